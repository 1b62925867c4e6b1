"""Projected gradient ascent on cross-entropy (Madry et al., 2018)."""

from pydantic import Field, PositiveInt
from torch import Tensor

from selfhealing.api.attack import Goal, Target
from selfhealing.api.options import Number, Plugin
from selfhealing.api.threat import Region
from selfhealing.plugins.attacks.steps import Best


class PGD(Plugin):
    """Steps of one size from a random start. It returns the worst point on the way."""

    steps: PositiveInt = 40
    """Gradient steps per restart."""
    step_size: Number | None = Field(default=None, gt=0)
    """As a share of the budget. The default is 2.5/steps, and no less than a tenth."""
    restarts: PositiveInt = 1
    """Random starts."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        best, goal = Best(region.centre), Goal(labels)
        size = self.step_size or max(2.5 / self.steps, 0.1)
        for _ in range(self.restarts):
            points = region.random()
            for _ in range(self.steps):
                scores, gradient = target.gradient(points, goal)
                best.offer(points, target.criterion.margin(scores, labels))
                points = region.ascend(points, gradient, size)
            best.offer(points, target.criterion.margin(target.scores(points), labels))
        return best.points
