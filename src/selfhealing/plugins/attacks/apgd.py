"""Auto-PGD (Croce and Hein, 2020): the step halves whenever the loss stops rising."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from selfhealing.api.attack import Goal, Target
from selfhealing.api.options import Plugin
from selfhealing.api.threat import Region, per_sample
from selfhealing.plugins.attacks.steps import Best

_STEP_WEIGHT = 0.75
"""The weight of the new step beside the previous move, as published."""
_LEAST_RISING = 0.75
"""The step halves unless more than this share of a period's steps raised the loss, as published."""


class APGD(Plugin):
    """A run on cross-entropy, then one per rival class on the samples that are left.

    The targeted loss is the plain margin, which unlike the DLR loss exists for two and three
    classes. Steps ignore the gradient's size, so it is just as indifferent to the scores' scale.
    """

    steps: PositiveInt = 100
    """Gradient steps per run."""
    targets: NonNegativeInt = 9
    """Wrong classes to aim at, from the highest clean score down."""
    restarts: PositiveInt = 1
    """Repeats of all runs. The first starts at the linearised optimum, later ones at random."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        best = Best(region.centre)
        rivals = target.criterion.rivals(target.scores(region.centre), labels, self.targets)
        for restart in range(self.restarts):
            for goal in (Goal(labels), *(Goal(labels, rival) for rival in rivals.T)):
                rows = best.unbroken()
                if len(rows):
                    worst = self._run(target, region[rows], goal[rows], restart > 0)
                    best.offer_at(rows, worst.points, worst.values)
        return best.points

    def _run(self, target: Target, region: Region, goal: Goal, at_random: bool) -> Best:
        """Make one run, and return the points with the highest margin on its way."""
        if at_random:
            points = region.random()
        else:
            _, gradient = target.gradient(region.centre, goal)
            points = region.furthest(gradient)
        criterion = target.criterion
        by_margin, by_loss = Best(points), Best(points)
        previous, size = points, torch.full_like(region.radius, 2.0)
        halved = torch.ones_like(size, dtype=torch.bool)
        for begin, end in pairwise(_checkpoints(self.steps)):
            rises = torch.zeros_like(size)
            best_loss_before = last_loss = by_loss.values
            for _ in range(begin, end):
                scores, gradient = target.gradient(points, goal)
                loss = criterion.loss(scores, goal)
                by_margin.offer(points, criterion.margin(scores, goal.labels))
                by_loss.offer(points, loss)
                rises = rises + (loss > last_loss)
                last_loss = loss
                step = per_sample(size, points) * region.direction(points, gradient)
                step = region.project(points + step) - points
                moved = points + _STEP_WEIGHT * step + (1 - _STEP_WEIGHT) * (points - previous)
                previous, points = points, region.project(moved)
            oscillating = rises <= _LEAST_RISING * (end - begin)
            stalled = ~halved & (by_loss.values <= best_loss_before)
            halved = oscillating | stalled
            size = torch.where(halved, size / 2, size)
            by_margin.offer(points, criterion.margin(target.scores(points), goal.labels))
            points = torch.where(per_sample(halved, points), by_loss.points, points)
        return by_margin


def _checkpoints(steps: int) -> Iterator[int]:
    """Yield the steps at which the step size may halve.

    The periods between them start at 22% of the steps, and shrink by 3 points each time, to 6%.
    """
    done, share = 0, 0.22
    while done < steps:
        yield done
        done += max(1, round(share * steps))
        share = max(0.06, share - 0.03)
    yield steps
