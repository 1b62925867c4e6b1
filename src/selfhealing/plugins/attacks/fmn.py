"""The fast minimum-norm attack (Pintor et al., 2021), with targeted runs."""

from dataclasses import replace
from math import cos, pi

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from selfhealing.api.attack import Goal, Target
from selfhealing.api.options import Plugin
from selfhealing.api.scores import margin
from selfhealing.api.threat import Region, per_sample
from selfhealing.plugins.attacks.steps import Best, direction, ranked_rivals

_SCREENED = 9


class FMN(Plugin):
    """Ascends inside a ball that shrinks while the model is fooled, and grows while it isn't."""

    steps: PositiveInt = 30
    """Gradient steps per run."""
    targets: NonNegativeInt = 3
    """Wrong classes to aim at, those with the nearest linearised boundary first."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        return region.project(self.nearest(target, region, labels))

    def nearest(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        best = Best(region.centre)
        for rival in self._rivals(target, region, labels).T:
            self._run(target, region, Goal(labels, rival), Best(region.centre), best)
        # Refine each sample's best, towards the class that it reached.
        reached = ranked_rivals(target.scores(best.points), labels, 1)[:, 0]
        self._run(target, region, Goal(labels, reached), best, best)
        return best.points

    def _rivals(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        ranked = ranked_rivals(target.scores(region.centre), labels, max(_SCREENED, self.targets))
        distances = []
        for rival in ranked.T:
            scores, gradient = target.rough.gradient(region.centre, goal := Goal(labels, rival))
            distances.append(-goal(scores) / region.size(gradient, dual=True).clamp(min=1e-30))
        return ranked.gather(1, torch.stack(distances, 1).argsort(1)[:, : self.targets])

    def _run(self, target: Target, region: Region, goal: Goal, start: Best, best: Best) -> None:
        points, found = start.points, start.values.isfinite()
        radius, velocity = region.distance(points), torch.zeros_like(points)
        for step in range(self.steps):
            scores, gradient = target.gradient(points, goal)
            wrong, distance = margin(scores, goal.labels) > 0, region.distance(points)
            best.offer(points, torch.where(wrong, -distance, -torch.inf))
            found = found | wrong
            fade = (1 + cos(pi * step / self.steps)) / 2
            # Newton's step for the radius, a little too far so that it lands on the wrong side.
            slope = region.size(gradient, dual=True)
            reach = torch.where(slope > 0, -goal(scores) / slope, 0)
            reach = torch.where(wrong, reach.clamp(max=0), reach.clamp(min=0))
            limit = torch.where(found, distance * (0.02 + 0.3 * fade), distance + region.radius)
            radius = (distance + reach.clamp(-limit, limit)) * (1.001 + 0.05 * fade * ~found)
            ball = replace(region, radius=radius)
            scale = gradient.abs().flatten(1).mean(1).clamp(min=1e-37)
            velocity = 0.5 * velocity + gradient / per_sample(scale, gradient)
            grown = per_sample(radius / distance.clamp(min=1e-30), points).clamp(max=2)
            points = region.centre + (points - region.centre) * grown
            points = ball.project(points + 0.8 * fade * direction(ball, points, velocity))
            if not step:
                points = torch.where(per_sample(found, points), points, ball.furthest(gradient))
