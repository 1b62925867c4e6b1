"""The inner attack of adversarial training, for trainers and for constraints alike."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from selfhealing.api.options import Number
from selfhealing.api.threat import Ball, Bounds, Corruption, Region, Threat, corrupt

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
    def _threats_replace_eps(cls, options: Any) -> Any:
        """Check the threats that `heal` sets, and let them stand in for the required `eps`."""
        if not (isinstance(options, Mapping) and options.get("threats")):
            return options
        if not all(isinstance(threat, Threat | Corruption) for threat in options["threats"]):
            raise ValueError("only a region to search or a corruption can be fitted against")
        return {"eps": 0, **options}

    def perturbed(
        self, inputs: Tensor, bounds: Bounds, loss: Callable[[Tensor], Tensor], done: float = 1.0
    ) -> Tensor:
        """Return points near `inputs` with a high `loss`, at the share `done` of training.

        Call it in eval mode, so that batch statistics see no half-made example.
        """
        threats = self.threats or (self,)
        index = int(torch.randint(len(threats), ())) if len(threats) > 1 else 0
        threat = threats[index]
        if isinstance(threat, Corruption):
            return corrupt(threat, inputs, bounds)
        budget_share = min(1.0, done / self.ramp) if self.ramp else 1.0
        region: Region = threat.around(inputs, bounds).resized(budget_share)
        points = region.random()
        for _ in range(self.steps):
            points = self.ascended(region, points, loss)
        return points

    def ascended(self, region: Region, points: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `points` after one step of gradient ascent."""
        with torch.enable_grad():
            moving = points.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self.objective(loss(moving)).sum(), moving)
        return self.moved(region, points, gradient)

    def objective(self, losses: Tensor) -> Tensor:
        """Return what the steps maximise, given each sample's loss."""
        return losses

    def moved(self, region: Region, points: Tensor, gradient: Tensor) -> Tensor:
        """Return `points` moved along `gradient`, within the region."""
        return region.ascend(points, gradient, self.step_length())

    def step_length(self) -> float:
        """Return the length of one step, in radii."""
        return min(_LONGEST_STEP, 2 / self.steps)
