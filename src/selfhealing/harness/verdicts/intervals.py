"""Requirements' values as sums of independent means, with their intervals and bounds.

The ends of each mean's interval are combined by the method of variance estimates recovery (Zou
and Donner, 2008), which for two rates is Newcombe's.
"""

from dataclasses import dataclass
from math import floor, hypot, inf, log10, sqrt

import numpy as np
from numpy.typing import NDArray
from scipy import special
from torch import Tensor

from selfhealing.api.measurement import Reading
from selfhealing.harness.core.stats import Interval, Share

FEWEST_FOR_STUDENT = 30
"""With fewer values than this, a skewed loss breaks Student's bound, so none is given."""


def _binary(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def mean_interval(values: Tensor) -> Interval:
    """Wilson's interval for outcomes of 0 or 1, and otherwise Student's."""
    return Interval(**vars(Share.of(values))) if _binary(values) else Interval.of_mean(values)


def _error_above(values: Tensor, risks: NDArray[np.float64], flip: bool) -> NDArray[np.float64]:
    """How far the true mean may lie above the observed one or, with `flip`, below it.

    For a rate this is Clopper and Pearson's exact bound, and otherwise Student's.
    """
    n = len(values)
    if _binary(values):
        count = n - float(values.sum()) if flip else float(values.sum())
        end = special.betaincinv(count + 1, n - count, 1 - risks) if count < n else 0 * risks + 1
        return np.asarray(end - count / n)
    if n < FEWEST_FOR_STUDENT:
        return np.full_like(risks, inf)
    return np.asarray(special.stdtrit(n - 1, 1 - risks) * float(values.std()) / sqrt(n))


@dataclass(frozen=True)
class SumOfMeans:
    """Σ coefficient·mean(values), over sets of rows that don't overlap."""

    terms: list[tuple[float, Tensor]]
    weight_error: float = 0.0
    """The standard error that comes from coefficients which are themselves estimated."""

    @classmethod
    def of_contrast(
        cls, own: Tensor, others: Tensor, sign: float, ratio: float = 1.0, pooled: bool = True
    ) -> "SumOfMeans":
        """sign·(the group's mean − ratio·its peers'). If `pooled`, the peers include the group."""
        size = len(own) + len(others)
        share = len(own) / size if pooled else 0.0
        terms = [(sign * (1 - ratio * share), own), (-sign * ratio * (1 - share), others)]
        gap = float(own.mean() - others.mean()) if len(others) else 0.0
        error = ratio * abs(gap) * sqrt(share * (1 - share) / size)
        return cls([each for each in terms if each[0]], error)

    @classmethod
    def of_reading(cls, reading: Reading, index: int) -> "SumOfMeans | None":
        """A mean that a level binds, or None if a set of rows that it needs is empty."""
        column = reading.samples[:, index]
        if (contrast := reading.contrast) is None:
            column = column[~column.isnan()]
            return cls([(1.0, column)]) if len(column) else None
        own, peers = contrast.members[:, index], contrast.peers[:, index]
        others = peers & ~own
        if not own.any() or (contrast.ratio and not others.any()):
            return None
        sign, pooled = float(contrast.signs[index]), bool((own & peers).any())
        return cls.of_contrast(column[own], column[others], sign, contrast.ratio, pooled)

    @property
    def value(self) -> float:
        return sum(weight * float(values.mean()) for weight, values in self.terms)

    def interval(self) -> Interval:
        below, above = [], []
        for weight, values in self.terms:
            own = mean_interval(values)
            ends = sorted(weight * (end - own.value) for end in (own.low, own.high))
            below.append(ends[0])
            above.append(ends[1])
        value, n = self.value, len(self.terms[0][1])
        return Interval(value, value - hypot(*below), value + hypot(*above), n)

    def bound(self, risks: NDArray[np.float64], upper: bool) -> NDArray[np.float64]:
        """For each risk, a value that the truth lies beyond with no more than that chance."""
        squares = (special.ndtri(1 - risks) * self.weight_error) ** 2
        for weight, values in self.terms:
            squares += (weight * _error_above(values, risks, (weight > 0) != upper)) ** 2
        return np.asarray(self.value + (1 if upper else -1) * np.sqrt(squares))


@dataclass(frozen=True)
class WholeStatistic:
    """A statistic of all the rows at once. Its spread over `sections` of them gives its error."""

    value: float
    sections: Tensor
    n: int

    def interval(self) -> Interval:
        deviations = self.sections - self.sections.mean()
        half = Interval.of_mean(deviations).high if len(deviations) > 1 else 0.0
        return Interval(self.value, self.value - half, self.value + half, self.n)

    def bound(self, risks: NDArray[np.float64], upper: bool) -> NDArray[np.float64]:
        count = len(self.sections)
        error = float(self.sections.std()) / sqrt(count) if count > 1 else inf
        reach = special.stdtrit(max(1, count - 1), 1 - risks) * error
        return np.asarray(self.value + (reach if upper else -reach))


def estimate_of(reading: Reading, index: int, size: int) -> SumOfMeans | WholeStatistic | None:
    """What one constraint on a mean or on a statistic binds, from `size` rows."""
    if reading.whole is None:
        return SumOfMeans.of_reading(reading, index)
    sections = reading.samples[:, index]
    return WholeStatistic(float(reading.values[index]), sections[sections.isfinite()], size)


def shown(interval: Interval) -> str:
    """Its three numbers with the same decimals, or the value alone if it is exact."""
    size = max(abs(interval.low), abs(interval.high))
    form = f".{max(0, 2 - floor(log10(size)))}f" if 1e-4 < size < 1e6 else ".3g"
    ends = f" [{interval.low:{form}}, {interval.high:{form}}]" * (interval.low != interval.high)
    return f"{interval.value:{form}}{ends}"
