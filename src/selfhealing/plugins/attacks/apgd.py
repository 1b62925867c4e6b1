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
                rows = (best.values <= 0).nonzero()[:, 0]
                if len(rows):
                    found = self._run(target, region[rows], goal[rows], restart > 0)
                    best.offer_at(rows, found.points, found.values)
        return best.points

    def _run(self, target: Target, region: Region, goal: Goal, at_random: bool) -> Best:
        if at_random:
            points = region.random()
        else:
            points = region.furthest(target.gradient(region.centre, goal)[1])
        worst, peak, criterion = Best(points), Best(points), target.criterion
        previous, size = points, torch.full_like(region.radius, 2.0)
        halved = torch.ones_like(size, dtype=torch.bool)
        for begin, end in pairwise(_checkpoints(self.steps)):
            rises, record, last = torch.zeros_like(size), peak.values, peak.values
            for _ in range(begin, end):
                scores, gradient = target.gradient(points, goal)
                loss = criterion.loss(scores, goal)
                worst.offer(points, criterion.margin(scores, goal.labels))
                peak.offer(points, loss)
                rises, last = rises + (loss > last), loss
                step = per_sample(size, points) * region.direction(points, gradient)
                ahead = region.project(points + step) - points
                moved = points + 0.75 * ahead + 0.25 * (points - previous)
                previous, points = points, region.project(moved)
            halved = (rises <= 0.75 * (end - begin)) | (~halved & (peak.values <= record))
            size = torch.where(halved, size / 2, size)
            worst.offer(points, criterion.margin(target.scores(points), goal.labels))
            points = torch.where(per_sample(halved, points), peak.points, points)
        return worst


def _checkpoints(steps: int) -> Iterator[int]:
    """Periods of 22% of the steps, shrinking by 3 points each time, down to 6%."""
    done, share = 0, 0.22
    while done < steps:
        yield done
        done, share = done + max(1, round(share * steps)), max(0.06, share - 0.03)
    yield steps
