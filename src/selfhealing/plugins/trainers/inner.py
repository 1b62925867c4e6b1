"""The inner attack of adversarial training, for trainers and for constraints alike."""

from collections.abc import Callable

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from selfhealing.api.options import Number
from selfhealing.api.threat import Ball, Bounds, Region
from selfhealing.plugins.attacks.steps import direction

_LONGEST_STEP = 1.25
"""In radii: the step that keeps single-step training from collapsing (Wong et al., 2020)."""


class InnerAttack(Ball):
    """Projected gradient ascent from a random start, whose steps can cross the ball once."""

    steps: PositiveInt = 7
    """Gradient steps for each perturbation."""
    ramp: Number = Field(default=0.2, ge=0, le=1)
    """The share of training over which the budget grows from 0, which avoids early collapse."""

    def perturbed(
        self, inputs: Tensor, bounds: Bounds, loss: Callable[[Tensor], Tensor], done: float = 1.0
    ) -> Tensor:
        """Points near `inputs` at which `loss` is high, when the share `done` of training is over.

        Call it in eval mode, so that batch statistics see no half-made example.
        """
        self.check(bounds)
        share = min(1.0, done / self.ramp) if self.ramp else 1.0
        attack = self.model_copy(update={"eps": self.eps * share})
        region = attack.around(inputs, bounds)
        points = region.random()
        for _ in range(self.steps):
            points = attack.ascended(region, points, loss)
        return points

    def ascended(self, region: Region, points: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """`points` after one step."""
        with torch.enable_grad():
            moving = points.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self.objective(loss(moving)).sum(), moving)
        return region.project(points + self.move(region, points, gradient))

    def objective(self, losses: Tensor) -> Tensor:
        """What the steps climb."""
        return losses

    def move(self, region: Region, points: Tensor, gradient: Tensor) -> Tensor:
        """One step, before it is projected."""
        return self.step_length() * direction(region, points, gradient)

    def step_length(self) -> float:
        """In radii."""
        return min(_LONGEST_STEP, 2 / self.steps)
