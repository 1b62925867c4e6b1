"""Confidence intervals, the paired test behind a verdict, and paired timings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, sqrt
from statistics import median
from time import perf_counter

import numpy as np
import torch
from scipy import stats
from torch import Tensor

CONFIDENCE = 0.95
_MOST_PAIRS = 200
"""The most pairs of timings behind a ratio."""
_RESAMPLES = 400
"""The bootstrap's number of resamples."""


@dataclass(frozen=True)
class Interval:
    """An estimate from `n` samples, with its 95% confidence interval."""

    value: float
    """The estimate. A share runs from 0 to 1."""
    low: float
    """The interval's lower end."""
    high: float
    """The interval's upper end."""
    n: int
    """The number of samples."""

    @staticmethod
    def of_mean(values: Tensor, least: float = -inf, most: float = inf) -> "Interval":
        """Return Student's interval, cut to the range that the mean is known to lie in."""
        values = values.cpu().double()
        n, mean = len(values), float(values.mean())
        quantile = float(stats.t.ppf((1 + CONFIDENCE) / 2, max(1, n - 1)))
        half_width = quantile * float(values.std()) / sqrt(n) if n > 1 else abs(mean)
        return Interval(mean, max(least, mean - half_width), min(most, mean + half_width), n)

    def __str__(self) -> str:
        return f"{self.value:.3g} [{self.low:.3g}, {self.high:.3g}]"


class Share(Interval):
    """An interval from 0 to 1, which prints as percentages."""

    @classmethod
    def of(cls, successes: Tensor) -> "Share":
        """Return Wilson's interval, from a 0, a 1 or a random model's success rate per sample.

        Rates vary less than coin flips with the same mean, so the interval still covers.
        SciPy's own takes whole counts only.
        """
        n, p = len(successes), float(successes.cpu().double().mean())
        z2_over_n = float(stats.norm.ppf((1 + CONFIDENCE) / 2)) ** 2 / n
        centre = (p + z2_over_n / 2) / (1 + z2_over_n)
        half_width = sqrt(z2_over_n * p * (1 - p) + z2_over_n**2 / 4) / (1 + z2_over_n)
        return cls(
            p, min(p, max(0.0, centre - half_width)), max(p, min(1.0, centre + half_width)), n
        )

    @classmethod
    def resampled(cls, statistic: Callable[[Tensor], float], n: int) -> "Share":
        """Return the bootstrap interval of `statistic`, a function of some of the `n` rows."""
        drawn = torch.from_numpy(np.random.default_rng(0).choice(n, (_RESAMPLES, n)))
        tail, value = (1 - CONFIDENCE) / 2, statistic(torch.arange(n))
        low, high = np.quantile([statistic(rows) for rows in drawn], [tail, 1 - tail]).tolist()
        return cls(value, min(low, value), max(high, value), n)

    def __str__(self) -> str:
        return f"{self.value:.1%} [{100 * self.low:.1f}, {100 * self.high:.1f}]"


@dataclass(frozen=True)
class Comparison:
    """The exact McNemar test of two classifiers on the same samples."""

    gained: int
    """Samples that only the second gets right."""
    lost: int
    p_value: float

    @classmethod
    def of(cls, before: Tensor, after: Tensor) -> "Comparison":
        """Run the test on a value per sample: 0 or 1, or a rate of success."""
        before, after = _outcomes(before), _outcomes(after)
        gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
        p_value = float(stats.binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0
        return cls(gained, lost, p_value)

    @property
    def significant(self) -> bool:
        return self.p_value < 1 - CONFIDENCE


def _outcomes(rates: Tensor) -> Tensor:
    """Draw a success or a failure from each rate, since the test needs outcomes.

    Each place always gets the same draw, so equal rates never differ.
    """
    return rates > torch.rand(len(rates), generator=torch.Generator().manual_seed(0))


def unpaired(before: Interval, after: Interval) -> float:
    """Return the p-value of Welch's test, from two estimates and the widths of their intervals."""
    if min(before.n, after.n) < 2:
        return 1.0
    std_before, std_after = _implied_std(before), _implied_std(after)
    if not (std_before or std_after):
        return float(before.value == after.value)
    test = stats.ttest_ind_from_stats(
        before.value, std_before, before.n, after.value, std_after, after.n, equal_var=False
    )
    return float(test.pvalue)


def _implied_std(interval: Interval) -> float:
    """Return the standard deviation at which Student's interval is as wide as its wider side."""
    half_width = max(interval.high - interval.value, interval.value - interval.low)
    quantile = stats.t.ppf((1 + CONFIDENCE) / 2, interval.n - 1)
    return float(half_width * sqrt(interval.n) / quantile)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values by Holm's method, for the number of tests, whatever their dependence."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    scaled = np.take(p_values, order) * np.arange(len(order), 0, -1)
    adjusted[order] = np.maximum.accumulate(scaled).clip(max=1)
    return [float(p_value) for p_value in adjusted]


def p_text(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def time_ratio(first: Callable[[], object], second: Callable[[], object], seconds: float) -> float:
    """Return `first`'s time over `second`'s: the median of pairs timed for about `seconds`."""

    def timed(work: Callable[[], object]) -> float:
        start = perf_counter()
        work()
        return perf_counter() - start

    affordable = int(seconds / (timed(first) + timed(second)))  # this first pair also warms up
    pairs = min(_MOST_PAIRS, max(3, affordable)) if affordable else 1
    return median(timed(first) / timed(second) for _ in range(pairs))
