"""The mean of one set of rows, with its interval and its one-sided bounds."""

from dataclasses import dataclass
from math import inf, isfinite

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats
from torch import Tensor

from selfhealing.harness.core.stats import CONFIDENCE, Interval, Share

Array = NDArray[np.float64]
_LEAST_REACH, _MOST_REACH = 2.0, 100.0
"""Of an assumed limit, in distances from the median to the furthest value."""


def is_rate(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def mean_interval(values: Tensor, weights: Tensor | None = None) -> Interval:
    """Wilson's interval for outcomes of 0 or 1, Student's for others, and Gaffke's with weights."""
    if weights is None:
        return Interval(**vars(Share.of(values))) if is_rate(values) else Interval.of_mean(values)
    x, w, risk = values.double().numpy(), weights.numpy(), np.array([(1 - CONFIDENCE) / 2])
    value = float(np.average(x, weights=w))
    low, high = (0, 1) if is_rate(values) else (x.min(), x.max())
    below, above = _Side.of(-x, w, -low).error(risk), _Side.of(x, w, high).error(risk)
    return Interval(value, value - float(below[0]), value + float(above[0]), len(x))


def assumed_cap(values: Array) -> float:
    """A cap for values that have none. The heavier their tail, the further out it lies."""
    median, quartile, most = np.quantile(values, [0.5, 0.75, 1]).tolist()
    heaviness = (most - median) / (quartile - median) if quartile > median else inf
    return float(median + (most - median) * min(max(heaviness, _LEAST_REACH), _MOST_REACH))


@dataclass(frozen=True)
class _Side:
    """Gaffke's upper bound on the mean of values that have a limit.

    It is a quantile of the mean under Dirichlet weights, with one more row that lies at the limit.
    That row stands for the large values that a sample is too small to show. The quantile is taken
    from the first three moments. For outcomes of 0 or 1 it is Clopper and Pearson's bound.
    """

    room: float
    """From the observed mean to the limit."""
    shift: float
    deviation: float
    skew: float

    @classmethod
    def of(cls, values: Array, weights: Array | None, limit: float) -> "_Side":
        mean, n = float(np.average(values, weights=weights)), len(values) + 1
        shares = np.ones(n) if weights is None else np.append(weights, weights.max())
        shares /= shares.sum()
        centred = np.append(values, limit) - mean
        parts = shares * (centred - (shift := float(shares @ centred)))
        size = float(np.abs(parts).max())
        parts /= size or 1  # so that cubes of very large or small values stay finite
        variance = float(parts @ parts) * n / (n + 1)
        third = 2 * float(parts @ (parts * parts)) * n * n / ((n + 1) * (n + 2))
        skew = third / variance**1.5 if variance else 0.0
        return cls(limit - mean, shift, size * variance**0.5, skew)

    def error(self, risks: Array) -> Array:
        reach = self.shift + self.deviation * stats.pearson3.ppf(1 - risks, self.skew)
        return np.asarray(np.clip(reach, 0, max(0.0, self.room)))


@dataclass(frozen=True)
class Mean:
    """What bounds need of some rows' values. It holds none of them."""

    interval: Interval
    weight: float
    squared_weight: float
    """The sums of the rows' weights, and of their squares."""
    sides: tuple[_Side, _Side] | None
    """Below and above. None for a plain rate, which has exact bounds."""
    assumed: tuple[float | None, float | None] = (None, None)
    """The floor and the cap, each if it isn't known."""

    @classmethod
    def of(
        cls,
        values: Tensor,
        limits: tuple[float, float] = (-inf, inf),
        weights: Tensor | None = None,
    ) -> "Mean":
        """Values that are all 0 or 1 are a rate, unless a limit says that they may be larger."""
        x, w = values.double().numpy(), None if weights is None else weights.numpy()
        total, squares = (len(x), len(x)) if w is None else (float(w.sum()), float(w @ w))
        interval = mean_interval(values, weights)
        if is_rate(values) and (limits[1] == 1 or not isfinite(limits[1])):
            sides = None if w is None else (_Side.of(-x, w, 0), _Side.of(x, w, 1))
            return cls(interval, total, squares, sides)
        low = min(limits[0], x.min()) if isfinite(limits[0]) else -assumed_cap(-x)
        high = max(limits[1], x.max()) if isfinite(limits[1]) else assumed_cap(x)
        assumed = (None if isfinite(limits[0]) else low, None if isfinite(limits[1]) else high)
        return cls(interval, total, squares, (_Side.of(-x, w, -low), _Side.of(x, w, high)), assumed)

    def error(self, risks: Array, upward: bool) -> Array:
        """For each risk, how far the true mean may lie from the observed one in that direction."""
        if self.sides is not None:
            return self.sides[upward].error(risks)
        n = self.interval.n
        count = round(n * (self.interval.value if upward else 1 - self.interval.value))
        end = special.betaincinv(count + 1, n - count, 1 - risks) if count < n else 0 * risks + 1
        return np.asarray(end - count / n)
