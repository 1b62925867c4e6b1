"""The default attack where the attacker picks which values change: L0 and patches.

A run keeps a fading sum of all its gradients, and stands at the best point for that sum (dual
averaging). A value that has left the set is remembered, so the set settles instead of cycling.
Rounds of runs from random sets, and of swaps, follow for as long as they break samples. All
survivors take part: one well-placed value can close any gap, so a margin says little here. Those
runs move values to the bounds, so sweeps and a last ascent look at what lies between.
"""

from math import cos, pi
from typing import Literal, cast

import torch
from torch import Tensor

from selfhealing.api.attack import Goal, Target
from selfhealing.api.norms import Sparse
from selfhealing.api.options import Plugin
from selfhealing.api.threat import Region, per_sample
from selfhealing.plugins.attacks.climb import progress
from selfhealing.plugins.attacks.square import Square
from selfhealing.plugins.attacks.steps import Best
from selfhealing.plugins.attacks.sweep import Sweep

_PLANS = {"quick": (8, 2, 1, 0), "standard": (16, 9, 3, 2500), "thorough": (40, 30, 10, 10_000)}
"""The steps of a run, the rival classes, the rounds in a row that may break nothing, and the
queries of a last random search from nothing, which reaches sets that no gradient points to."""
_MOST_ROUNDS = 40
_MEMORY = 0.9
"""The share of the summed gradients that each step keeps."""
_SWAP_ROUNDS, _SWAPS = 4, 12
"""In each round: the gradients that are taken, and the sets that are tried for each."""
_SWEPT = {"quick": 1400, "standard": 5500, "thorough": 70_000}
"""The queries that a sweep may take to try each value alone. Beyond that it groups them."""
_SMALL, _MOST_SWEEPS = 64, 4
"""Up to this many values, sweeps are cheap enough to build a set value by value."""
_AREA = 0.02
"""A random swap is as large as in the last stages of a random search."""


class SparseSearch(Plugin):
    """Searches for the set of values to change, then for the best values within it."""

    effort: Literal["quick", "standard", "thorough"] = "standard"
    """How long the runs are, and how many there are."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        steps, most, patience, queries = _PLANS[self.effort]
        best, clean = Best(region.centre), target.scores(region.centre)
        rivals = target.criterion.rivals(clean, labels, most)

        def run(rows: Tensor, rival: Tensor | None, start: Tensor | None, length: int) -> None:
            if len(rows):
                goal = Goal(labels[rows], rival)
                points = _run(target.rough, region[rows], goal, start, length, 1)
                best.offer_at(rows, points, target.margins(points, goal.labels))

        def alive() -> Tensor:
            return (best.values <= 0).nonzero()[:, 0]

        run(alive(), None, None, steps)
        for rival in rivals.T:
            run(rows := alive(), rival[rows], None, steps // 3)
        idle = 0
        for _ in range(_MOST_ROUNDS):
            if idle >= patience or not len(rows := alive()):
                break
            run(rows, None, region[rows].random(), steps)
            for _ in range(_SWAP_ROUNDS if target.draws == 1 else 0):
                if len(left := alive()):
                    _swap(target, region, labels, best, left)
            idle = 0 if len(alive()) < len(rows) else idle + 1
        if queries and len(rows := alive()):
            search = Square(queries=max(1, queries // target.draws))
            points = search.propose(target, region[rows], labels[rows])
            best.offer_at(rows, points, target.margins(points, labels[rows]))
        _between_the_bounds(target, region, labels, best, _SWEPT[self.effort] // target.draws)
        return best.points

    def refine(
        self, target: Target, region: Region, goal: Goal, start: Tensor, steps: int, size: float
    ) -> Tensor:
        return _run(target, region, goal, start, steps, size)


def _between_the_bounds(
    target: Target, region: Region, labels: Tensor, best: Best, queries: int
) -> None:
    if not len(rows := (best.values <= 0).nonzero()[:, 0]):
        return
    part, aims, small = region[rows], labels[rows], region.centre[0].numel() <= _SMALL
    grown = part.centre
    for _ in range(int(part.radius.max().clamp(1, _MOST_SWEEPS)) if small else 1):
        grown = Sweep(queries=queries).search(target, part, aims, grown)
    for points in (best.points[rows], grown):
        held = cast(Sparse, part.norm).support((points - part.centre).abs(), part.radius) > 0
        for _ in range(min(_MOST_SWEEPS, int(held.expand_as(points)[0].sum())) * small):
            points = Sweep(queries=queries // 16).search(target, part, aims, points, held)
        points = _ascended(target, part, Goal(aims), points, held)
        best.offer_at(rows, points, target.margins(points, aims))


def _ascended(target: Target, region: Region, goal: Goal, points: Tensor, held: Tensor) -> Tensor:
    """The best point of an ascent that moves only the `held` values, in ever shorter steps."""
    best, (low, high), steps = Best(points), region.corners, 12
    for step in range(steps):
        scores, gradient = target.gradient(points, goal)
        best.offer(points, progress(target, scores, goal))
        size = (1 + cos(pi * step / steps)) ** 2 / 16
        points = (points + size * (high - low) * gradient.sign() * held).clamp(low, high)
    return best.points


def _swap(target: Target, region: Region, labels: Tensor, best: Best, rows: Tensor) -> None:
    """Give up a few changed values for others, and keep what helps.

    A value changes by its whole range, over which the gradient only roughly ranks the choices.
    So a third of the new values are ones that it favours, and the rest are drawn at random.
    """
    part, points = region[rows], best.points[rows]
    _, gradient = target.rough.gradient(points, Goal(labels[rows]))
    gradient = gradient / per_sample(gradient.flatten(1).abs().amax(1), gradient).clamp(min=1e-37)
    change = points - part.centre
    pixel = cast(Sparse, part.norm).pixels(change[:1])
    lost = per_sample(1 / part.size(change).clamp(min=1), pixel).clamp(min=0.1)
    unused, firm = gradient * (change == 0), 1e3 * change.sign()
    for _ in range(_SWAPS):
        kept = (torch.rand_like(pixel) - lost).gt_(0)
        tried = part.furthest((firm * kept).addcmul_(unused, torch.rand_like(pixel) ** 8))
        best.offer_at(rows, tried, target.margins(tried, labels[rows]))
    for _ in range(2 * _SWAPS):
        tried = part.mutate(best.points[rows], change, _AREA)
        best.offer_at(rows, tried, target.margins(tried, labels[rows]))


def _run(
    target: Target, region: Region, goal: Goal, start: Tensor | None, steps: int, size: float
) -> Tensor:
    def work(rows: slice) -> list[Tensor]:
        part, aim = region[rows], goal[rows]
        points = part.centre if start is None else start[rows]
        best, change = Best(points), points - part.centre
        total, held = change.sign(), change != 0
        for step in range(steps):
            scores, gradient = target.gradient(points, aim)
            best.offer(points, progress(target, scores, aim))
            steepest = per_sample(gradient.flatten(1).abs().amax(1), gradient).clamp(min=1e-37)
            total = _MEMORY * total + size * gradient / steepest
            # The first steps stay on the random set that they were given, to give it a chance.
            keep = start is not None and size >= 1 and step < steps // 3
            points = part.furthest(total * held if keep else total)
        best.offer(points, progress(target, target.scores(points), aim))
        return [best.points]

    return target.counter.batched(len(region), work)[0]
