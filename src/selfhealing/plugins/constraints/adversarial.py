"""Bounds on the mean adversarial loss, whose perturbations are searched for or sampled."""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from selfhealing.api.options import Number
from selfhealing.api.requirements import Adversary, Batch, Requirement, Task
from selfhealing.api.threat import Ball, Region, per_sample
from selfhealing.plugins.constraints.capped import Capped
from selfhealing.plugins.trainers.inner import InnerAttack

_PUSHES, _PUSH_STEPS = (4, 20), 10
"""From the suite's points, the loss is climbed in steps of half a radius and then of a tenth."""


class AdversarialLoss(Capped, InnerAttack):
    """The mean over samples of the highest loss in the ball ≤ level.

    PGD finds the perturbations in training. The default suite of attacks judges the result.
    """

    level: Number = Field(ge=0)
    """The most that the mean adversarial loss may be."""

    def requirement(self, task: Task) -> Requirement:
        self.check(task.bounds)
        task.needs_labels("an adversarial loss")

        def losses(batch: Batch) -> Tensor:
            with batch.deployed():
                points = self.perturbed(batch.inputs, task.bounds, batch.loss_at, batch.done)
            return batch.loss_at(points)

        def pushed(batch: Batch, start: Tensor) -> Tensor:
            region, highest = self.around(batch.inputs, task.bounds), batch.loss_at(start)
            for steps in _PUSHES:  # plain PGD, whatever chain a subclass samples from
                attack = InnerAttack.model_construct(**{**dict(self), "steps": steps})
                points = start
                for _ in range(_PUSH_STEPS):
                    points = attack.ascended(region, points, batch.loss_at)
                    higher = (found := batch.loss_at(points)) > highest
                    start = torch.where(per_sample(higher, points), points, start)
                    highest = highest.maximum(found)
            return highest

        name = f"loss within {self.norm} {np.max(self.eps):.3g}"
        threat = {"threat": {key: getattr(self, key) for key in Ball.model_fields}}
        return self.capped(
            Requirement((name,), self.level, losses, adversary=Adversary(threat, pushed))
        )


class DALE(AdversarialLoss):
    """Dual adversarial learning (Robey et al., 2021): perturbations come from a Langevin chain.

    With η the step and T the temperature, in units of the ball's radius:

        sign:      δ ← δ + η·sign(∇ log ℓ) + √(2ηT)·Laplace noise
        gradient:  δ ← δ + η²/(2T)·∇ log ℓ + η·Gaussian noise

    The first is the published rule. Only the second has the density ℓ^(1/T) as its limit.
    """

    drift: Literal["sign", "gradient"] = "sign"
    """`gradient` keeps the gradient's size, and so samples in proportion to the loss."""
    temperature: Number = Field(default=1e-4, gt=0)
    """Near 0 the chain seeks the worst case. At 1, `gradient` has a density proportional to ℓ."""
    step_size: Number | None = Field(default=None, gt=0)
    """η. The default is 2 / steps."""

    def objective(self, losses: Tensor) -> Tensor:
        return (losses + 1e-12).log()

    def step_length(self) -> float:
        return self.step_size or super().step_length()

    def moved(self, region: Region, points: Tensor, gradient: Tensor) -> Tensor:
        origin = torch.zeros_like(points[:1])
        # How far one coordinate moves when the budget is spread over them all.
        reach = replace(region[:1], centre=origin, bounds=None).furthest(origin + 1).mean()
        step = self.step_length()
        if self.drift == "gradient":
            drift = (step * reach) ** 2 / (2 * self.temperature) * gradient
            return region.project(points + drift + step * reach * torch.randn_like(points))
        uniform = 2 * torch.rand_like(points) - 1
        laplace = uniform.sign() * (1 - uniform.abs()).clamp(min=1e-7).log()
        noise: Tensor = (2 * step * self.temperature) ** 0.5 * reach * laplace
        return region.project(points + step * region.direction(points, gradient) + noise)
