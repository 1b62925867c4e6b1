"""Training on a risk of the loss over uniformly random perturbations."""

from typing import ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from selfhealing.api.data import Splits
from selfhealing.api.options import Number
from selfhealing.api.scores import class_scores, task_loss
from selfhealing.api.threat import Ball
from selfhealing.plugins.trainers.erm import ERM, STEP_PASSES
from selfhealing.plugins.trainers.risks import cvar, log_sum_exp, lp_norm


class _Soft(ERM, Ball):
    fits_any_task: ClassVar[bool] = False
    draws: PositiveInt = 10
    """Random perturbations of each sample in each step."""

    def risk(self, losses: Tensor) -> Tensor:
        """Reduce losses of shape (draws, samples) to one value for each sample."""
        raise NotImplementedError

    def passes_per_sample(self) -> float:
        return STEP_PASSES * self.draws

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, data: Splits, done: float) -> Tensor:
        self.check(data.bounds)
        points = self.around(torch.cat([x] * self.draws), data.bounds).uniform()
        scores = class_scores(model(points))
        losses = task_loss(scores, torch.cat([y] * self.draws), per_sample=True)
        return self.risk(losses.view(self.draws, -1)).mean()


class LogSumExp(_Soft):
    """(1/τ)·log E[exp(τℓ)] (Li et al., 2021)."""

    tau: Number = Field(default=2.0, ge=0)
    """0 gives the mean loss, and a large value the worst."""

    def risk(self, losses: Tensor) -> Tensor:
        return log_sum_exp(losses, self.tau)


class Lp(_Soft):
    """E[ℓ^p]^(1/p) (Rice et al., 2021)."""

    p: Number = Field(default=4.0, ge=1)
    """1 gives the mean loss, and a large value the worst."""

    def risk(self, losses: Tensor) -> Tensor:
        return lp_norm(losses, self.p)


class CVaR(_Soft):
    """The mean loss over the worst share ρ of perturbations (Robey et al., 2022)."""

    rho: Number = Field(default=0.1, ge=0, le=1)
    """1 gives the mean loss, and 0 the worst."""

    def risk(self, losses: Tensor) -> Tensor:
        return cvar(losses, self.rho)
