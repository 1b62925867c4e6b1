"""The fast minimum-norm attack (Pintor et al., 2021), with targeted runs."""

from dataclasses import replace
from math import cos, pi

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from selfhealing.api.attack import Goal, Target
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin
from selfhealing.api.scores import margin
from selfhealing.api.threat import Region, per_sample
from selfhealing.plugins.attacks.steps import Best, blended, needs_classes

_SCREENED = 9
"""The leading wrong classes among which the nearest are looked for."""
_SETTLED_BY = 0.85
"""The share of a run in which the direction settles, which leaves the rest to the radius alone."""
_OVERSHOOT, _MORE_OVERSHOOT = 1.0003, 0.003
"""The radius aims past the boundary by this factor, and by more if the last step fell short."""


class FMN(Plugin):
    """Ascends inside a ball that shrinks while the model is fooled, and grows while it isn't.

    The radius follows Newton's method, in place of the published fixed schedule.
    """

    steps: PositiveInt = 30
    """Gradient steps per run, tripled for L1."""
    targets: NonNegativeInt = 3
    """Wrong classes to aim at, those with the nearest linearised boundary first."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        return region.project(self.nearest(target, region, labels))

    def nearest(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        needs_classes(target, "fmn")
        if not region.norm.order:
            raise InputError(f"fmn and curve need the norm linf, l2 or l1, not {region.norm}")
        best = Best(region.centre)
        for rival in self._rivals(target, region, labels).T:
            self._run(target, region, Goal(labels, rival), Best(region.centre), best)
        # Refine each sample's best, towards the class that it reached.
        reached = target.criterion.rivals(target.scores(best.points), labels, 1)[:, 0]
        self._run(target, region, Goal(labels, reached), best, best)
        return best.points

    def _rivals(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        """Return the wrong classes whose linearised boundaries are nearest."""
        ranked = target.criterion.rivals(
            target.scores(region.centre), labels, max(_SCREENED, self.targets)
        )
        distances = []
        for rival in ranked.T:
            goal = Goal(labels, rival)
            scores, gradient = target.rough.gradient(region.centre, goal)
            distances.append(-goal(scores) / region.size(gradient, dual=True).clamp(min=1e-30))
        return ranked.gather(1, torch.stack(distances, 1).argsort(1)[:, : self.targets])

    def _run(self, target: Target, region: Region, goal: Goal, start: Best, best: Best) -> None:
        """Make one run from `start`, and offer each point that fools the model to `best`."""
        points, has_example = start.points.clone(), start.values.isfinite()
        velocity, steps = torch.zeros_like(points), self.steps * region.norm.slowness
        for step in range(steps):
            scores, gradient = target.gradient(points, goal)
            wrong, distance = margin(scores, goal.labels) > 0, region.distance(points)
            best.offer(points, torch.where(wrong, -distance, -torch.inf))
            has_example = has_example | wrong
            fade = (1 + cos(pi * min(1, step / (_SETTLED_BY * steps)))) / 2
            if not step:
                radius = _radius(region, distance, -goal(scores), region.size(gradient, dual=True))
                leap = replace(region, radius=radius).furthest(gradient)
                points = torch.where(per_sample(has_example, points), points, leap)
                continue
            change = points - region.centre
            slope = (gradient * change).flatten(1).sum(1) / distance.clamp(min=1e-30)
            radius = _radius(region, distance, -goal(scores), slope)
            overshoot = _OVERSHOOT + _MORE_OVERSHOOT * ~wrong
            ball = replace(region, radius=radius * overshoot)
            growth = per_sample(ball.radius / distance.clamp(min=1e-30), change)
            rescaled = region.centre + change * growth
            velocity = blended(velocity, gradient, region)
            turn = region.norm.longest_step * fade * ball.direction(points, velocity)
            points = ball.project(rescaled + turn)


def _radius(region: Region, distance: Tensor, gap: Tensor, slope: Tensor) -> Tensor:
    """Take Newton's step for the radius at which the gap to the boundary closes, within limits."""
    stride = torch.where(distance > 0, distance, 4 * region.radius)
    step = torch.where(slope > 0, gap / slope, gap.sign() * stride)
    # An estimator's scores are in float64, whatever its inputs are in.
    return distance + step.to(distance).clamp(-0.3 * distance, stride)
