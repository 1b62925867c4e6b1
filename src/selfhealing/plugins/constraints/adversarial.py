"""Bounds on the mean adversarial loss, whose perturbations are searched for or sampled."""

from collections.abc import Callable
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from selfhealing.api.options import Number, Plugin
from selfhealing.api.requirements import Batch, Requirement, Task
from selfhealing.api.threat import Ball, Region
from selfhealing.plugins.attacks.steps import direction


class AdversarialLoss(Plugin, Ball):
    """The mean over samples of the highest loss in the ball ≤ level, by PGD."""

    level: Number = Field(ge=0)
    """The most that the mean adversarial loss may be."""
    steps: PositiveInt = 7
    """Gradient steps for each perturbation."""
    ramp: Number = Field(default=0.2, ge=0, le=1)
    """The share of training over which the budget grows from 0."""

    def requirement(self, task: Task) -> Requirement:
        self.check(task.bounds)
        task.needs_labels("an adversarial loss")

        def losses(batch: Batch) -> Tensor:
            share = min(1.0, batch.done / self.ramp) if self.ramp else 1.0
            region = Ball(norm=self.norm, eps=self.eps * share).around(batch.inputs, task.bounds)
            with batch.deployed():
                points = self.perturbed(region, lambda x: batch.loss(batch.predict(x)))
            return batch.loss(batch.predict(points))

        return Requirement((f"loss within {self.norm} {self.eps:.3g}",), self.level, losses)

    def perturbed(self, region: Region, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """A point of each sample's region at which `loss` is high."""
        points = region.random()
        for _ in range(self.steps):
            with torch.enable_grad():
                losses = loss(points.requires_grad_())
                (gradient,) = torch.autograd.grad(self._potential(losses).sum(), points)
            points = points.detach()
            points = region.project(points + self._move(region, points, gradient))
        return points

    def _potential(self, losses: Tensor) -> Tensor:
        return losses

    def _move(self, region: Region, points: Tensor, gradient: Tensor) -> Tensor:
        return min(1.25, 2 / self.steps) * direction(region, points, gradient)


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

    def _potential(self, losses: Tensor) -> Tensor:
        return (losses + 1e-12).log()

    def _move(self, region: Region, points: Tensor, gradient: Tensor) -> Tensor:
        step = self.step_size or min(1.25, 2 / self.steps)
        order = {"linf": 0.0, "l2": 0.5, "l1": 1.0}[region.norm]
        reach: Tensor = region.radius[0] / points[0].numel() ** order  # for one coordinate
        if self.drift == "gradient":
            drift = (step * reach) ** 2 / (2 * self.temperature) * gradient
            return drift + step * reach * torch.randn_like(points)
        uniform = 2 * torch.rand_like(points) - 1
        laplace = uniform.sign() * (1 - uniform.abs()).clamp(min=1e-7).log()
        noise: Tensor = (2 * step * self.temperature) ** 0.5 * reach * laplace
        return step * direction(region, points, gradient) + noise
