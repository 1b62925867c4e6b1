"""The cascade's optimiser: projected ascent with momentum and a step that decays to nothing."""

from math import cos, pi

import torch
from torch import Tensor

from selfhealing.api.attack import Goal, Target
from selfhealing.api.scores import margin
from selfhealing.api.threat import Region, per_sample
from selfhealing.plugins.attacks.steps import Best, direction

MOMENTUM = 0.5


def progress(scores: Tensor, goal: Goal) -> Tensor:
    """The goal's margin while the model is right, and the best class's once it is wrong."""
    overall = margin(scores, goal.labels)
    return overall if goal.rivals is None else torch.where(overall > 0, overall, goal(scores))


def climb(
    target: Target, region: Region, goal: Goal, start: Tensor | None, steps: int, size: float
) -> tuple[Tensor, Tensor]:
    """The best points found and their `progress`, one batch at a time.

    Without a `start`, the first step leaps from the clean input to the optimum of the linearised
    model, so a linear classifier is solved exactly.
    """

    def work(rows: slice) -> tuple[Tensor, Tensor]:
        part, aim = region[rows], goal[rows]
        points = part.centre if start is None else start[rows]
        best, velocity = Best(points), torch.zeros_like(points)
        for step in range(steps):
            scores, gradient = target.gradient(points, aim)
            best.offer(points, progress(scores, aim))
            scale = gradient.abs().flatten(1).mean(1).clamp_(min=1e-37)
            velocity = MOMENTUM * velocity + gradient / per_sample(scale, gradient)
            if start is None and not step:
                points = part.furthest(gradient)
            else:
                length = size * (1 + cos(pi * step / steps)) / 2
                points = part.project(points.add(direction(part, points, velocity), alpha=length))
        last = progress(target.scores(points), aim)
        if target.draws > 1:  # the best of many noisy values is merely the luckiest
            return points, last.double()
        best.offer(points, last)
        return best.points, best.values

    points, values = target.meter.batched(len(region), work)
    return points, values
