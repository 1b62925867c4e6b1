"""Sharing the budget among the sites, by the error that each byte removes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from selfhealing.plugins.tracking.control import NO_CONTROL, SCALES, bytes_of
from selfhealing.plugins.tracking.regression import Gains

_NEGLIGIBLE = 1e-5
"""A step that removes less than this share of all the error isn't worth its time in each pass."""


class _Choice(NamedTuple):
    rank: int
    size: int
    gain: float


class _Step(NamedTuple):
    gain_per_byte: float
    site: int
    start: _Choice
    end: _Choice


def ranks_within(gains: Sequence[Gains], budget: int) -> list[int]:
    """Return each site's rank. The best steps come first, for as long as `budget` has bytes."""
    steps = [step for site, own in enumerate(gains) for step in _steps(site, own)]
    least = _NEGLIGIBLE * sum(step.end.gain - step.start.gain for step in steps)
    ranks = [NO_CONTROL] * len(gains)
    for _, site, start, end in sorted(steps, key=lambda step: -step.gain_per_byte):
        fits = ranks[site] == start.rank and end.size - start.size <= budget
        if fits and end.gain - start.gain > least:
            ranks[site], budget = end.rank, budget - (end.size - start.size)
    return ranks


def _steps(site: int, gains: Gains) -> Iterator[_Step]:
    """Yield the steps along the concave hull of a site's gain against its bytes."""
    start, *choices = _choices(gains)
    while choices:
        slopes = [(end.gain - start.gain) / (end.size - start.size) for end in choices]
        best = slopes.index(max(slopes))
        yield _Step(slopes[best], site, start, choices[best])
        start, choices = choices[best], choices[best + 1 :]


def _choices(gains: Gains) -> list[_Choice]:
    """Return the controls that a site may have, each larger than the one before."""
    features, totals = gains.features, (gains.of_scales + gains.by_rank.cumsum(0)).tolist()
    by_rank = {NO_CONTROL: 0.0, SCALES: gains.of_scales}
    by_rank |= {rank: gain for rank, gain in enumerate(totals, 1) if 2 * rank + 1 < features}
    if len(totals) == features > 1:
        by_rank[features] = totals[-1]
    return [_Choice(rank, bytes_of(features, rank), gain) for rank, gain in by_rank.items()]
