"""The default attack where the attacker picks which values change: L0, patches and categories.

A run keeps a fading sum of all its gradients, and stands at the best point for that sum (dual
averaging). A value that has left the set is remembered, so the set settles instead of cycling.
Rounds of runs from random sets, and of swaps, follow for as long as they break samples. All
survivors take part: one well-placed value can close any gap, so a margin says little here.
"""

from typing import Literal

import torch
from torch import Tensor

from selfhealing.api.attack import Goal, Target
from selfhealing.api.options import Plugin
from selfhealing.api.threat import Region, per_sample
from selfhealing.plugins.attacks.climb import progress
from selfhealing.plugins.attacks.square import Square
from selfhealing.plugins.attacks.steps import Best

_PLANS = {"quick": (8, 2, 1, 0), "standard": (16, 9, 3, 2500), "thorough": (40, 30, 10, 10_000)}
"""The steps of a run, the rival classes, the rounds in a row that may break nothing, and the
queries of a last random search from nothing, which reaches sets that no gradient points to."""
_MOST_ROUNDS = 40
_MEMORY = 0.9
"""The share of the summed gradients that each step keeps."""
_SWAP_ROUNDS, _SWAPS = 4, 12
"""In each round: the gradients that are taken, and the sets that are tried for each."""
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
        return best.points

    def refine(
        self, target: Target, region: Region, goal: Goal, start: Tensor, steps: int, size: float
    ) -> Tensor:
        return _run(target, region, goal, start, steps, size)


def _swap(target: Target, region: Region, labels: Tensor, best: Best, rows: Tensor) -> None:
    """Give up a few changed values for others, and keep what helps.

    A value changes by its whole range, over which the gradient only roughly ranks the choices.
    So a third of the new values are ones that it favours, and the rest are drawn at random.
    """
    part, points = region[rows], best.points[rows]
    _, gradient = target.rough.gradient(points, Goal(labels[rows]))
    gradient = gradient / per_sample(gradient.flatten(1).abs().amax(1), gradient).clamp(min=1e-37)
    change = points - part.centre
    pixels = change[:, :1] if change.ndim == 4 else change
    lost = per_sample(1 / part.size(change).clamp(min=1), pixels).clamp(min=0.1)
    for _ in range(_SWAPS):
        kept = (torch.rand_like(pixels) > lost) & (change != 0)
        favoured = gradient * torch.rand_like(pixels) ** 8 * (change == 0)
        tried = part.furthest(torch.where(kept, 1e3 * change.sign(), favoured))
        best.offer_at(rows, tried, target.margins(tried, labels[rows]))
    for _ in range(2 * _SWAPS):
        tried = part.mutate(best.points[rows], torch.randn_like(points).sign(), _AREA)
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
