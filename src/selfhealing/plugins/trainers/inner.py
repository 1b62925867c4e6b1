"""The inner attack of adversarial training, for trainers and for constraints alike."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from selfhealing.api.options import Number
from selfhealing.api.region import clipped
from selfhealing.api.threat import Ball, Bounds, Corruption, Region, Threat, edges

_LONGEST_STEP = 1.25
"""In radii: the step that keeps single-step training from collapsing (Wong et al., 2020)."""


class InnerAttack(Ball):
    """Projected gradient ascent from a random start, whose steps can cross the ball once."""

    steps: PositiveInt = 7
    """Gradient steps for each perturbation."""
    ramp: Number = Field(default=0.2, ge=0, le=1)
    """The share of training over which the budget grows from 0, which avoids early collapse."""
    threats: tuple[Any, ...] = Field(default=(), exclude=True)
    """Set by `heal`, in place of `norm` and `eps`. Each batch meets one of them, at random."""

    @model_validator(mode="before")
    @classmethod
    def _budget(cls, given: Any) -> Any:
        if not (isinstance(given, Mapping) and given.get("threats")):
            return given
        if not all(isinstance(each, Threat | Corruption) for each in given["threats"]):
            raise ValueError("only a region to search or a corruption can be fitted against")
        return {"eps": 0, **given}

    def perturbed(
        self, inputs: Tensor, bounds: Bounds, loss: Callable[[Tensor], Tensor], done: float = 1.0
    ) -> Tensor:
        """Points near `inputs` at which `loss` is high, when the share `done` of training is over.

        Call it in eval mode, so that batch statistics see no half-made example.
        """
        threat, *others = self.threats or (self,)
        if others:
            threat = self.threats[int(torch.randint(len(self.threats), ()))]
        if isinstance(threat, Corruption):
            limits = edges(bounds, inputs)
            return clipped(threat.apply(inputs, limits), limits)
        share = min(1.0, done / self.ramp) if self.ramp else 1.0
        region: Region = threat.around(inputs, bounds).resized(share)
        points = region.random()
        for _ in range(self.steps):
            points = self.ascended(region, points, loss)
        return points

    def ascended(self, region: Region, points: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """`points` after one step."""
        with torch.enable_grad():
            moving = points.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self.objective(loss(moving)).sum(), moving)
        return self.moved(region, points, gradient)

    def objective(self, losses: Tensor) -> Tensor:
        """What the steps climb."""
        return losses

    def moved(self, region: Region, points: Tensor, gradient: Tensor) -> Tensor:
        return region.ascend(points, gradient, self.step_length())

    def step_length(self) -> float:
        """In radii."""
        return min(_LONGEST_STEP, 2 / self.steps)
