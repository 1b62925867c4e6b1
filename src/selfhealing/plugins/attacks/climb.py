"""The cascade's optimiser: projected ascent with momentum and a step that decays to nothing."""

from dataclasses import replace
from math import cos, pi

import torch
from torch import Tensor

from selfhealing.api.attack import Goal, Target
from selfhealing.api.scores import margin
from selfhealing.api.threat import Region
from selfhealing.plugins.attacks.steps import LONGEST, Best, blended, direction

_WIDENING = 2
"""Long L1 runs start in a ball this many radii wider, where the right values are easier to find."""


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

    widening = _WIDENING if region.norm == "l1" and steps >= 10 and size >= 1 else 0
    size *= LONGEST[region.norm]

    def work(rows: slice) -> tuple[Tensor, Tensor]:
        part, aim = region[rows], goal[rows]
        points = part.centre if start is None else start[rows]
        best, velocity, ball = Best(points), torch.zeros_like(points), part
        for step in range(steps):
            scores, gradient = target.gradient(points, aim)
            if ball is part:
                best.offer(points, progress(scores, aim))
            wider = widening * max(0, 1 - step / (0.6 * steps))
            ball = replace(part, radius=part.radius * (1 + wider)) if wider else part
            velocity = blended(velocity, gradient, part)
            if start is None and not step:
                points = ball.furthest(gradient)
            else:
                length = size * (1 + cos(pi * step / steps)) / 2
                points = ball.project(points.add(direction(ball, points, velocity), alpha=length))
        last = progress(target.scores(points), aim)
        if target.draws > 1:  # the best of many noisy values is merely the luckiest
            return points, last.double()
        best.offer(points, last)
        return best.points, best.values

    points, values = target.counter.batched(len(region), work)
    return points, values
