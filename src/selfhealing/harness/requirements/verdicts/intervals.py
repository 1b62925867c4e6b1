"""Requirements' values as sums of independent means, with their intervals and bounds.

The ends of each mean's interval are combined by the method of variance estimates recovery (Zou
and Donner, 2008), which for two rates is Newcombe's.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import floor, hypot, inf, log10, sqrt

import numpy as np
import torch
from scipy import special
from torch import Tensor

from selfhealing.api.measurement import Reading, by_constraint
from selfhealing.harness.core.stats import Interval
from selfhealing.harness.requirements.verdicts.means import Array, Mean

FEWEST_WITHOUT_CAP = 100
"""Fewer values than this show too little of their tail for a cap to be assumed."""


@dataclass(frozen=True)
class SumOfMeans:
    """offset + Σ coefficient·mean, over sets of rows that don't overlap."""

    terms: list[tuple[float, Mean]]
    weight_error: float = 0.0
    """The standard error that comes from coefficients which are themselves estimated."""
    offset: float = 0.0
    rows: int | None = None
    """The rows behind a term whose values are each a statistic of many."""

    @classmethod
    def of_contrast(
        cls, own: Mean, others: Mean, sign: float, ratio: float = 1.0, pooled: bool = True
    ) -> "SumOfMeans":
        """sign·(the group's mean − ratio·its peers'). If `pooled`, the peers include the group."""
        total = own.weight + others.weight
        share = own.weight / total if pooled else 0.0
        terms = [(sign * (1 - ratio * share), own), (-sign * ratio * (1 - share), others)]
        spread = (1 - share) ** 2 * own.squared_weight + share**2 * others.squared_weight
        gap = abs(own.interval.value - others.interval.value)
        return cls(terms, ratio * gap * sqrt(spread) / total if pooled else 0.0)

    @property
    def value(self) -> float:
        return self.offset + sum(weight * mean.interval.value for weight, mean in self.terms)

    @property
    def assumed(self) -> list[float]:
        """The limits that the upper bound takes for values which have none."""
        ends = (mean.assumed[weight > 0] for weight, mean in self.terms if self.rows is None)
        return sorted(each for each in ends if each is not None)

    def interval(self) -> Interval:
        below, above = [], []
        for weight, mean in self.terms:
            own = mean.interval
            ends = sorted(weight * (end - own.value) for end in (own.low, own.high))
            below.append(ends[0])
            above.append(ends[1])
        value, n = self.value, self.rows or self.terms[0][1].interval.n
        return Interval(value, value - hypot(*below), value + hypot(*above), n)

    def bound(self, risks: Array, upper: bool) -> Array:
        """For each risk, a value that the truth lies beyond with no more than that chance."""
        reach = special.ndtri(1 - risks) * self.weight_error
        for weight, mean in self.terms:
            upward = (weight > 0) == upper
            few = (self.rows or mean.interval.n) < FEWEST_WITHOUT_CAP
            if upper and few and mean.assumed[upward] is not None:
                return np.full_like(risks, inf)
            reach = np.hypot(reach, weight * mean.error(risks, upward))
        return np.asarray(self.value + (reach if upper else -reach))


def estimates_of(
    reading: Reading, size: int, weights: Tensor | None = None
) -> Iterator[SumOfMeans | None]:
    """What each constraint on a mean or a statistic binds, or None if it has no rows to go by."""
    if reading.whole is not None:
        yield _of_statistic(reading, size)
    elif reading.contrast is not None:
        yield from _of_contrasts(reading, weights)
    else:
        for column in reading.samples.T:
            mean = _mean(reading, column, ~column.isnan(), weights)
            yield SumOfMeans([(1.0, mean)]) if mean else None


def _mean(reading: Reading, values: Tensor, rows: Tensor, weights: Tensor | None) -> Mean | None:
    if not rows.any():
        return None
    own = None if weights is None else weights[rows]
    return Mean.of(values[rows], reading.requirement.limits, own)


def _of_statistic(reading: Reading, size: int) -> SumOfMeans | None:
    """Its spread over sections of the rows gives its error. With none, the data has no say."""
    value, sections = float(reading.values[0]), reading.samples[reading.samples.isfinite()]
    if not len(sections):
        return None
    if len(sections) > 1 and (sections == value).all():
        return SumOfMeans([], offset=value, rows=size)
    mean = Mean.of(sections, reading.requirement.limits)
    return SumOfMeans([(1.0, mean)], offset=value - mean.interval.value, rows=size)


def _of_contrasts(reading: Reading, weights: Tensor | None) -> Iterator[SumOfMeans | None]:
    contrast, known = reading.contrast, dict[tuple[int, bytes], Mean | None]()
    assert contrast is not None

    def mean(column: int, cells: Tensor) -> Mean | None:
        if (key := (column, np.packbits(cells.numpy()).tobytes())) not in known:
            rows = cells[contrast.cell_of]
            known[key] = _mean(reading, reading.samples[:, column], rows, weights)
        return known[key]

    columns = torch.arange(reading.samples.shape[1])[None]
    for at, column in enumerate(by_constraint(columns, reading.requirement, 1)[0].tolist()):
        members, peers = contrast.members[:, at], contrast.peers[:, at]
        sign, own = float(contrast.signs[at]), mean(column, members)
        if not contrast.ratio or own is None:
            yield SumOfMeans([(sign, own)]) if own else None
        else:
            others, pooled = mean(column, peers & ~members), bool((members & peers).any())
            yield (
                SumOfMeans.of_contrast(own, others, sign, contrast.ratio, pooled)
                if others
                else None
            )


def shown(interval: Interval) -> str:
    """Its three numbers with the same decimals, or the value alone if it is exact."""
    size = max(abs(interval.low), abs(interval.high))
    form = f".{max(0, 2 - floor(log10(size)))}f" if 1e-4 < size < 1e6 else ".3g"
    ends = f" [{interval.low:{form}}, {interval.high:{form}}]" * (interval.low != interval.high)
    return f"{interval.value:{form}}{ends}"
