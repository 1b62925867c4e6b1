"""The default attack where the attacker picks which values change: L0, patches and categories.

A run keeps a fading sum of all its gradients, and stands at the best point for that sum (dual
averaging). A value that has left the set is remembered, so the set settles instead of cycling.
Runs from random sets follow, as in the cascade, for the samples that are nearest to breaking.
"""

from typing import Literal

from torch import Tensor

from selfhealing.api.attack import Goal, Target
from selfhealing.api.options import Plugin
from selfhealing.api.threat import Region, per_sample
from selfhealing.plugins.attacks.climb import progress
from selfhealing.plugins.attacks.steps import Best

_PLANS = {"quick": (8, 2, 1), "standard": (16, 9, 8), "thorough": (40, 30, 40)}
"""The steps of a run, the rival classes, and the rounds of restarts."""
_MEMORY = 0.9
"""The share of the summed gradients that each step keeps."""
_RESTARTS, _FEWEST = 2, 8
"""Runs per sample in each round, and the fewest samples that go on to the next."""


class SparseSearch(Plugin):
    """Searches for the set of values to change, then for the best values within it."""

    effort: Literal["quick", "standard", "thorough"] = "standard"
    """How long the runs are, and how many there are."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        steps, most, rounds = _PLANS[self.effort]
        best, clean = Best(region.centre), target.scores(region.centre)
        first = target.criterion.margin(clean, labels)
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
        hopeful = max(_FEWEST, len(alive()) // 2)
        for _ in range(rounds):
            rows = alive()
            nearness = best.values[rows] / (best.values - first)[rows].clamp(min=1e-12)
            rows = rows[nearness.argsort(descending=True)[:hopeful]]
            chosen = rows.repeat(_RESTARTS)
            if len(rows):
                run(chosen, None, region[chosen].random(), steps)
            fell = int((best.values[rows] > 0).sum())
            hopeful = max(_FEWEST, len(rows) // 2 + 2 * fell)
        return best.points

    def refine(
        self, target: Target, region: Region, goal: Goal, start: Tensor, steps: int, size: float
    ) -> Tensor:
        return _run(target, region, goal, start, steps, size)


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
