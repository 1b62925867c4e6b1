"""Adversarial training: PGD-AT (Madry et al., 2018) and TRADES (Zhang et al., 2019)."""

from collections.abc import Callable

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from selfhealing.api.data import Splits
from selfhealing.api.options import Number
from selfhealing.api.scores import class_scores, task_loss
from selfhealing.api.threat import Ball, Region
from selfhealing.plugins.attacks.steps import direction
from selfhealing.plugins.trainers.erm import ERM


class Adversarial(ERM, Ball):
    """A trainer that searches each batch's ball for the worst case of a loss."""

    steps: PositiveInt = 7
    """Gradient steps of the inner attack."""
    ramp: Number = Field(default=0.2, ge=0, le=1)
    """The share of training over which the budget grows from 0, which avoids early collapse."""

    def region(self, x: Tensor, data: Splits, done: float) -> Region:
        self.check(data.bounds)
        share = min(1.0, done / self.ramp) if self.ramp else 1.0
        return Ball(norm=self.norm, eps=self.eps * share).around(x, data.bounds)

    def worst(self, model: nn.Module, region: Region, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """Raise `loss(scores)` in eval mode, so that batch statistics see no half-made example."""
        model.eval()
        points = region.random()
        for _ in range(self.steps):
            value = loss(class_scores(model(points.requires_grad_())))
            (gradient,) = torch.autograd.grad(value, points)
            step = min(1.25, 2 / self.steps) * direction(region, points.detach(), gradient)
            points = region.project(points.detach() + step)
        model.train()
        return points


class PGDTraining(Adversarial):
    """Cross-entropy on the worst input that PGD finds."""

    clean_share: Number = Field(default=0.0, ge=0, lt=1)
    """The share of each batch that is left unattacked, which trades robustness for accuracy."""

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, data: Splits, done: float) -> Tensor:
        spared = int(self.clean_share * len(x))
        region = self.region(x[spared:], data, done)
        worst = self.worst(model, region, lambda scores: task_loss(scores, y[spared:]))
        return super().loss(model, torch.cat([x[:spared], worst]), y, data, done)


class TRADES(Adversarial):
    """Cross-entropy on clean inputs, plus β times the worst KL(p(x) ‖ p(x′)) in the ball."""

    beta: Number = Field(default=6.0, ge=0)
    """The weight of the robust term."""

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, data: Splits, done: float) -> Tensor:
        clean = class_scores(model(x)).log_softmax(1)
        region = self.region(x, data, done)
        worst = self.worst(model, region, lambda scores: _divergence(clean.detach(), scores))
        robust = _divergence(clean, class_scores(model(worst)))
        return functional.nll_loss(clean, y) + self.beta * robust


def _divergence(clean: Tensor, scores: Tensor) -> Tensor:
    return functional.kl_div(scores.log_softmax(1), clean, reduction="batchmean", log_target=True)
