"""The default attack: many short runs, and long ones only where they may pay.

A short untargeted run breaks the easy samples. Each survivor is then paired with its wrong
classes, and the pairs go through rounds of growing length. A pair goes on only while the gap that
it has left is small beside the distance that it has come. The ideas are those of Adaptive Auto
Attack (Liu et al., 2022) and the minimum-margin attack (Gao et al., 2022).
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from selfhealing.api.attack import Goal, Target
from selfhealing.api.options import Plugin
from selfhealing.api.tasks import Classes, Masks
from selfhealing.api.threat import Region
from selfhealing.plugins.attacks import pixels
from selfhealing.plugins.attacks.climb import climb
from selfhealing.plugins.attacks.steps import Best


@dataclass(frozen=True)
class Round:
    """One round of runs on the pairs of a sample and a wrong class."""

    gap: float
    """A pair enters if its gap to the boundary is at most this share of its rise so far."""
    steps: int
    size: float = 1.0
    """The first step, as a share of the longest."""
    restarts: int = 0
    """Fresh starts per pair, run side by side. With none, a pair goes on from its best point."""
    precise: bool = False
    """Whether it runs at the model's full precision."""


@dataclass(frozen=True)
class Schedule:
    """All the runs at one level of effort."""

    opening: int
    """The steps of the first, untargeted run."""
    rivals: int
    """The most wrong classes that a survivor is paired with."""
    screening: int
    """The steps that every pair gets before the first round."""
    rounds: tuple[Round, ...]


SCHEDULES = {
    "quick": Schedule(8, 4, 2, (Round(0.8, 8), Round(0.15, 20, 0.4, precise=True))),
    "standard": Schedule(
        10,
        32,
        2,
        (
            Round(1.8, 6),
            Round(0.6, 15),
            Round(0.2, 20, restarts=3),
            Round(0.06, 40),
            Round(0.04, 30, restarts=5),
            Round(0.03, 30, 0.25, precise=True),
            Round(0.01, 100, 0.5, restarts=4),
            Round(0.01, 50, 0.04, precise=True),
        ),
    ),
    "thorough": Schedule(
        30,
        100,
        10,
        (
            Round(5.0, 30),
            Round(1.0, 60, restarts=1),
            Round(0.3, 40, restarts=8),
            Round(0.2, 200, precise=True),
            Round(0.08, 100, restarts=12),
            Round(0.05, 200, 0.25, precise=True),
        ),
    ),
}
_MOST_VALUES = 2**25
"""The most input values that all pairs in progress may hold, which bounds the memory."""
_WORTH_REPEATING, _MOST_REPEATS = 0.02, 4
"""A round of restarts is run again while this share of its runs cross the boundary."""
_SURE = 4.0
"""A random model whose margin is this many standard deviations from 0 has made up its mind."""


class Cascade(Plugin):
    """Drops broken samples, refills its batches, and gives effort to the nearest misses."""

    effort: Literal["quick", "standard", "thorough"] = "standard"
    """How many rounds there are, and how far from breaking a sample may be to enter them."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        if isinstance(target.criterion, Masks):
            return pixels.attack(target, region, labels, self.effort)
        search = _Search(target, region, labels)
        search.run(SCHEDULES[self.effort])
        if target.draws > 1 and target.criterion.decisive:
            search.make_certain(3 * SCHEDULES[self.effort].opening)
        return search.best.points

    def refine(
        self, target: Target, region: Region, goal: Goal, start: Tensor, steps: int, size: float
    ) -> Tensor:
        if isinstance(target.criterion, Masks):
            target = replace(target, criterion=pixels.Wavering())
        return climb(target, region, goal, start, steps, size)[0]


class _Search:
    """The cascade on one batch of samples."""

    def __init__(self, target: Target, region: Region, labels: Tensor) -> None:
        self.target, self.region, self.labels = target, region, labels
        self.best, self.clean = Best(region.centre), target.scores(region.centre)
        self.untargeted = Goal.scaled_to(self.clean, labels)

    def run(self, plan: Schedule) -> None:
        """Make the untargeted run, and take its survivors through the rounds."""
        all_rows = torch.arange(len(self.labels), device=self.labels.device)
        self._climb(all_rows, self.untargeted, None, Round(0, plan.opening))
        alive = all_rows[self.best.values <= 0]
        if not len(alive):
            return
        criterion = self.target.criterion
        if not criterion.decisive:  # every sample has further to go, so all get a long run
            self._climb(all_rows, self.untargeted, self.best.points, Round(0, 4 * plan.opening))
            return
        rivals = criterion.rivals(self.clean[alive], self.labels[alive], plan.rivals)
        samples_at_once = _MOST_VALUES // (self.region.centre[0].numel() * max(1, rivals.shape[1]))
        for part in torch.arange(len(alive), device=alive.device).split(max(1, samples_at_once)):
            self._rounds(plan, alive[part], rivals[part])

    def _rounds(self, plan: Schedule, alive: Tensor, rivals: Tensor) -> None:
        """Pair each of `alive` with its `rivals`, and give longer runs to the hopeful pairs."""
        rows = alive.repeat_interleave(max(1, rivals.shape[1]))
        if rivals.shape[1]:
            goal = Goal(self.labels[rows], rivals.flatten())
            clean, labels = self.clean[alive], self.labels[alive]
            losses = [self.target.criterion.loss(clean, Goal(labels, rival)) for rival in rivals.T]
            clean_values = torch.stack(losses, 1).flatten()
        else:
            goal = self.untargeted[rows]
            clean_values = self.target.criterion.margin(self.clean[rows], goal.labels)
        pairs = Best(self.region.centre[rows])
        pairs.offer(*self._climb(rows, goal, None, Round(0, plan.screening)))
        gain = torch.zeros_like(pairs.values)
        for stage in plan.rounds:
            for _ in range(_MOST_REPEATS if stage.restarts else 1):
                gap, rise = -pairs.values, pairs.values - clean_values
                chosen = self._hopeful_pairs(rows, gap, rise, gain, stage.gap)
                if not len(chosen):
                    break
                chosen = chosen.repeat(max(1, stage.restarts))
                if stage.restarts:
                    start = self._diverse_starts(rows[chosen])
                else:
                    start = pairs.points[chosen]
                points, values = self._climb(rows[chosen], goal[chosen], start, stage)
                before = pairs.values[chosen]
                if stage.precise:  # its first point was the pair's best, now valued exactly
                    pairs.values[chosen] = -torch.inf
                pairs.offer_at(chosen, points, values)
                gain[chosen] = pairs.values[chosen] - before
                if (values > 0).float().mean() < _WORTH_REPEATING:
                    break

    def make_certain(self, steps: int) -> None:
        """Against a random model, go on from crossing the boundary to being wrong every time."""
        self.best.values = self.target.margins(self.best.points, self.labels).to(self.best.values)
        # Aim at the leading rival, at any class, at the second rival, and at any class again.
        for rival in (0, None, 1, None):
            rows = (self.best.values.abs() < _SURE).nonzero()[:, 0]
            if not len(rows):
                return
            goal, start = self.untargeted[rows], self.best.points[rows]
            if rival is not None:
                scores = self.target.scores(start)
                ranked = self.target.criterion.rivals(scores, goal.labels, rival + 1)
                if ranked.shape[1]:
                    goal = Goal(goal.labels, ranked[:, -1])
            points, _ = climb(self.target, self.region[rows], goal, start, steps, 0.3)
            self.best.offer_at(rows, points, self.target.margins(points, goal.labels))

    def _hopeful_pairs(
        self, rows: Tensor, gap: Tensor, rise: Tensor, gain: Tensor, allowed_gap: float
    ) -> Tensor:
        """Return the unbroken pairs that are near, or whose last round suggests they will be."""
        hopeful = (gap <= allowed_gap * rise) | (gap <= 2 * gain)
        return (hopeful & (self.best.values[rows] <= 0)).nonzero()[:, 0]

    def _diverse_starts(self, rows: Tensor) -> Tensor:
        """Draw starts that differ in the model's output, not just input (Tashiro et al., 2020)."""
        region, classes = self.region[rows], self.clean.shape[1]
        random_class = torch.randint_like(rows, classes)
        rival = (random_class + torch.randint_like(rows, 1, classes)) % classes
        class_view = replace(self.target.rough, criterion=Classes())
        _, gradient = class_view.gradient(region.random(), Goal(random_class, rival))
        return region.project((region.furthest(gradient) + region.random()) / 2)

    def _climb(
        self, rows: Tensor, goal: Goal, start: Tensor | None, stage: Round
    ) -> tuple[Tensor, Tensor]:
        """Make one run on each of `rows`. What crosses at low precision is valued again in full."""
        target = self.target if stage.precise else self.target.rough
        steps = stage.steps * self.region.norm.slowness
        points, values = climb(target, self.region[rows], goal, start, steps, stage.size)
        crossed = values > 0
        if target is not self.target and crossed.any():
            exact = self.target.margins(points[crossed], goal.labels[crossed])
            values[crossed] = exact.to(self.best.values)
        self.best.offer_at(rows, points, values)
        return points, values
