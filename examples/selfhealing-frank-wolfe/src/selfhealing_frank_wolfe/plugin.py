from pydantic import PositiveInt
from torch import Tensor

from selfhealing.api.attack import Goal, Target
from selfhealing.api.options import Plugin
from selfhealing.api.threat import Region


class FrankWolfe(Plugin):
    """Frank-Wolfe: each step moves towards the ball's best point for the linearised model."""

    steps: PositiveInt = 10
    """Gradient steps."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        points = region.centre
        for step in range(self.steps):
            _, gradient = target.gradient(points, Goal(labels))
            points = points.lerp(region.furthest(gradient), 2 / (step + 2))
        return region.project(points)
