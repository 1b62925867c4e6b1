"""The default attack where the attacker picks which values change: L0 and patches.

A run keeps a fading sum of all its gradients, and stands at the best point for that sum (dual
averaging). A value that has left the set is remembered, so the set settles instead of cycling.
Rounds of runs from random sets, and of swaps, follow for as long as they break samples. All
survivors take part: one well-placed value can close any gap, so a margin says little here. Those
runs move values to the bounds, so sweeps and a last ascent look at what lies between.
"""

from math import cos, pi
from typing import Literal, NamedTuple, cast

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


class _Plan(NamedTuple):
    """The search at one level of effort."""

    steps: int
    """The steps of a run."""
    rivals: int
    """The most wrong classes to aim at."""
    patience: int
    """The rounds in a row that may break nothing."""
    random_queries: int
    """The queries of a last random search, which reaches sets that no gradient points to."""
    sweep_queries: int
    """The queries that a sweep may take to try each value alone. Beyond that it groups them."""


_PLANS = {
    "quick": _Plan(steps=8, rivals=2, patience=1, random_queries=0, sweep_queries=1400),
    "standard": _Plan(steps=16, rivals=9, patience=5, random_queries=2500, sweep_queries=5500),
    "thorough": _Plan(
        steps=40, rivals=30, patience=10, random_queries=10_000, sweep_queries=70_000
    ),
}
_MOST_ROUNDS = 40
_MEMORY = 0.9
"""The share of the summed gradients that each step keeps."""
_SWAP_ROUNDS, _SWAPS = 4, 12
"""In each round: the gradients that are taken, and the sets that are tried for each."""
_SMALL, _MOST_SWEEPS = 64, 4
"""Up to this many values, sweeps are cheap enough to build a set value by value."""
_AREA = 0.02
"""A random swap is as large as in the last stages of a random search."""


class SparseSearch(Plugin):
    """Searches for the set of values to change, then for the best values within it."""

    effort: Literal["quick", "standard", "thorough"] = "standard"
    """How long the runs are, and how many there are."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        plan = _PLANS[self.effort]
        best, clean = Best(region.centre), target.scores(region.centre)
        rivals = target.criterion.rivals(clean, labels, plan.rivals)

        def run(rows: Tensor, rival: Tensor | None, start: Tensor | None, steps: int) -> None:
            if len(rows):
                goal = Goal(labels[rows], rival)
                points = _dual_averaging(target.rough, region[rows], goal, start, steps, 1)
                best.offer_at(rows, points, target.margins(points, goal.labels))

        run(best.unbroken(), None, None, plan.steps)
        for rival in rivals.T:
            rows = best.unbroken()
            run(rows, rival[rows], None, plan.steps // 3)

        idle_rounds = 0
        swap_rounds = _SWAP_ROUNDS if target.draws == 1 else 0
        for _ in range(_MOST_ROUNDS):
            rows = best.unbroken()
            if idle_rounds >= plan.patience or not len(rows):
                break
            run(rows, None, region[rows].random(), plan.steps)
            for _ in range(swap_rounds):
                _swap(target, region, labels, best)
            broke_some = len(best.unbroken()) < len(rows)
            idle_rounds = 0 if broke_some else idle_rounds + 1

        rows = best.unbroken()
        if plan.random_queries and len(rows):
            search = Square(queries=max(1, plan.random_queries // target.draws))
            points = search.propose(target, region[rows], labels[rows])
            best.offer_at(rows, points, target.margins(points, labels[rows]))
        _between_the_bounds(target, region, labels, best, plan.sweep_queries // target.draws)
        return best.points

    def refine(
        self, target: Target, region: Region, goal: Goal, start: Tensor, steps: int, size: float
    ) -> Tensor:
        return _dual_averaging(target, region, goal, start, steps, size)


def _between_the_bounds(
    target: Target, region: Region, labels: Tensor, best: Best, queries: int
) -> None:
    """Try values between the bounds for the unbroken samples, and offer the results to `best`.

    That is done on each sample's best set so far, and on a new set that sweeps build.
    """
    rows = best.unbroken()
    if not len(rows):
        return
    part, part_labels = region[rows], labels[rows]
    small = region.centre[0].numel() <= _SMALL
    swept = part.centre
    building_sweeps = int(part.radius.max().clamp(1, _MOST_SWEEPS)) if small else 1
    for _ in range(building_sweeps):
        swept = Sweep(queries=queries).search(target, part, part_labels, swept)
    for points in (best.points[rows], swept):
        support = cast(Sparse, part.norm).support((points - part.centre).abs(), part.radius) > 0
        if small:
            support_size = int(support.expand_as(points)[0].sum())
            for _ in range(min(_MOST_SWEEPS, support_size)):
                sweep = Sweep(queries=queries // 16)
                points = sweep.search(target, part, part_labels, points, support)
        points = _ascend_on_support(target, part, Goal(part_labels), points, support)
        best.offer_at(rows, points, target.margins(points, part_labels))


def _ascend_on_support(
    target: Target, region: Region, goal: Goal, points: Tensor, support: Tensor
) -> Tensor:
    """Ascend in ever shorter steps, moving only the values in `support`. Return the best point."""
    best, steps = Best(points), 12
    low, high = region.corners
    for step in range(steps):
        scores, gradient = target.gradient(points, goal)
        best.offer(points, progress(target, scores, goal))
        size = (1 + cos(pi * step / steps)) ** 2 / 16
        points = (points + size * (high - low) * gradient.sign() * support).clamp(low, high)
    return best.points


def _swap(target: Target, region: Region, labels: Tensor, best: Best) -> None:
    """Give up a few of each unbroken sample's changed values for others, and keep what helps.

    A value changes by its whole range, over which the gradient only roughly ranks the choices.
    So a third of the new values are ones that it favours, and the rest are drawn at random.
    """
    rows = best.unbroken()
    if not len(rows):
        return
    part, points = region[rows], best.points[rows]
    _, gradient = target.rough.gradient(points, Goal(labels[rows]))
    gradient = gradient / per_sample(gradient.flatten(1).abs().amax(1), gradient).clamp(min=1e-37)
    change = points - part.centre
    pixel = cast(Sparse, part.norm).pixels(change[:1])
    dropped_share = per_sample(1 / part.size(change).clamp(min=1), pixel).clamp(min=0.1)
    unchanged_gradient = gradient * (change == 0)
    keep_priority = (
        1e3 * change.sign()
    )  # far above the scaled gradient, so a kept value stays in the set
    for _ in range(_SWAPS):
        kept = (torch.rand_like(pixel) - dropped_share).gt_(0)
        tried = part.furthest(
            (keep_priority * kept).addcmul_(unchanged_gradient, torch.rand_like(pixel) ** 8)
        )
        best.offer_at(rows, tried, target.margins(tried, labels[rows]))
    for _ in range(2 * _SWAPS):
        tried = part.mutate(best.points[rows], change, _AREA)
        best.offer_at(rows, tried, target.margins(tried, labels[rows]))


def _dual_averaging(
    target: Target, region: Region, goal: Goal, start: Tensor | None, steps: int, size: float
) -> Tensor:
    """Make one run of dual averaging, and return the best points on its way."""

    def work(rows: slice) -> list[Tensor]:
        part, part_goal = region[rows], goal[rows]
        points = part.centre if start is None else start[rows]
        best, change = Best(points), points - part.centre
        gradient_sum, start_support = change.sign(), change != 0
        for step in range(steps):
            scores, gradient = target.gradient(points, part_goal)
            best.offer(points, progress(target, scores, part_goal))
            steepest = per_sample(gradient.flatten(1).abs().amax(1), gradient).clamp(min=1e-37)
            gradient_sum = _MEMORY * gradient_sum + size * gradient / steepest
            # The first steps stay on the random set that they were given, to give it a chance.
            stays = start is not None and size >= 1 and step < steps // 3
            points = part.furthest(gradient_sum * start_support if stays else gradient_sum)
        best.offer(points, progress(target, target.scores(points), part_goal))
        return [best.points]

    return target.counter.batched(len(region), work)[0]
