"""The cascade's optimiser: projected ascent with momentum and a step that decays to nothing."""

from math import cos, pi

import torch
from torch import Tensor

from selfhealing.api.attack import Goal, Target
from selfhealing.api.threat import Region
from selfhealing.plugins.attacks.steps import Best, blended

_LONG_RUN = 10
"""A run of fewer steps has no time to come back from a widened ball."""
_NARROWED_BY = 0.6
"""The share of a run's steps after which a widened ball is back at its true size."""


def progress(target: Target, scores: Tensor, goal: Goal) -> Tensor:
    """Return the goal's margin while the model is right, and the best class's once it is wrong."""
    overall = target.criterion.margin(scores, goal.labels)
    if goal.rivals is None:
        return overall
    return torch.where(overall > 0, overall, target.criterion.loss(scores, goal))


def climb(
    target: Target, region: Region, goal: Goal, start: Tensor | None, steps: int, size: float
) -> tuple[Tensor, Tensor]:
    """Ascend one batch at a time, and return the best points with their `progress`.

    Without a `start`, the first step leaps from the clean input to the optimum of the linearised
    model, so a linear classifier is solved exactly.
    """
    long_run = steps >= _LONG_RUN and size >= 1
    widening = region.norm.widening if long_run else 0
    size *= region.norm.longest_step

    def work(rows: slice) -> tuple[Tensor, Tensor]:
        part, part_goal = region[rows], goal[rows]
        points = part.centre if start is None else start[rows]
        best, velocity, ball = Best(points), torch.zeros_like(points), part
        for step in range(steps):
            scores, gradient = target.gradient(points, part_goal)
            if ball is part:  # a point of a widened ball isn't allowed
                best.offer(points, progress(target, scores, part_goal))
            extra_radii = widening * max(0, 1 - step / (_NARROWED_BY * steps))
            ball = part.resized(1 + extra_radii) if extra_radii else part
            velocity = blended(velocity, gradient, part)
            if start is None and not step:
                points = ball.furthest(gradient)
            else:
                points = ball.ascend(points, velocity, size * (1 + cos(pi * step / steps)) / 2)
        last_values = progress(target, target.scores(points), part_goal)
        if target.draws > 1:  # the best of many noisy values is merely the luckiest
            return points, last_values.to(best.values)
        best.offer(points, last_values)
        return best.points, best.values

    points, values = target.counter.batched(len(region), work)
    return points, values
