"""Adversarial training: PGD-AT (Madry et al., 2018) and TRADES (Zhang et al., 2019)."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.torch.state import in_eval_mode
from selfhealing.api.data import Splits
from selfhealing.api.options import Number
from selfhealing.api.scores import class_scores
from selfhealing.plugins.trainers.erm import ERM, STEP_PASSES
from selfhealing.plugins.trainers.inner import InnerAttack


class Adversarial(ERM, InnerAttack):
    """A trainer that searches each batch's ball for the worst case of a loss."""

    def passes_per_sample(self) -> float:
        return STEP_PASSES * (1 + (self.steps or 1))

    def worst(
        self, model: nn.Module, x: Tensor, data: Splits, done: float, loss: Callable[..., Tensor]
    ) -> Tensor:
        """Return points near `x` at which `loss` of the model's output is high."""
        with in_eval_mode(model):
            return self.perturbed(x, data.bounds, lambda points: loss(model(points)), done)


class PGDTraining(Adversarial):
    """Cross-entropy on the worst input that PGD finds."""

    clean_share: Number = Field(default=0.0, ge=0, lt=1)
    """The share of each batch that is left unattacked, which trades robustness for accuracy."""

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, data: Splits, done: float) -> Tensor:
        clean_count = int(self.clean_share * len(x))
        loss = partial(data.task.output_loss, labels=y[clean_count:])
        adversarial = self.worst(model, x[clean_count:], data, done, loss)
        return super().loss(model, torch.cat([x[:clean_count], adversarial]), y, data, done)


class TRADES(Adversarial):
    """Cross-entropy on clean inputs, plus β times the worst KL(p(x) ‖ p(x′)) in the ball."""

    fits_any_task: ClassVar[bool] = False
    beta: Number = Field(default=6.0, ge=0)
    """The weight of the robust term."""

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, data: Splits, done: float) -> Tensor:
        clean_log_probs = class_scores(model(x)).log_softmax(1)
        adversarial = self.worst(
            model, x, data, done, partial(_divergence, clean_log_probs.detach())
        )
        robust_term = _divergence(clean_log_probs, model(adversarial))
        return functional.nll_loss(clean_log_probs, y) + self.beta * robust_term


def _divergence(clean_log_probs: Tensor, output: Any) -> Tensor:
    """Return the batch's mean KL divergence from the clean prediction to that of `output`."""
    return functional.kl_div(
        class_scores(output).log_softmax(1), clean_log_probs, reduction="batchmean", log_target=True
    )
