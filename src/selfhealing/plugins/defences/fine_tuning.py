"""Training every weight of the model, which healing leaves alone."""

from collections.abc import Mapping
from typing import Annotated, Any, cast

from pydantic import BeforeValidator
from torch import nn

from selfhealing._internal.registry.fields import Built
from selfhealing._internal.torch.state import in_eval_mode
from selfhealing.api.data import Splits, Trainer
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin

_USUAL = {"name": "distillation", "learning_rate": 1e-3}


def _over_usual(given: Any) -> Any:
    given = {"name": given} if isinstance(given, str) else given
    usual = isinstance(given, Mapping) and given.get("name") in (None, _USUAL["name"])
    return {**_USUAL, **given} if usual else given


class FineTuning(Plugin):
    """By default it has the disturbances, the loss and the number of samples that `heal` has."""

    trainer: Annotated[Trainer, Built("trainer"), BeforeValidator(_over_usual)] = cast(Any, {})
    """Options for `distillation`, or another trainer: `guarded-at` is adversarial fine-tuning."""
    eval_mode: bool = True
    """Train the model as it will run: without dropout, and with BatchNorm's statistics fixed."""

    def defend(self, model: nn.Module, data: Splits) -> nn.Module:
        if not (weights := [each for each in model.parameters() if each.is_floating_point()]):
            raise InputError("the model has no weights to train")
        for weight in weights:
            weight.requires_grad_()
        with in_eval_mode(model):
            self.trainer.train(_InEvalMode(model) if self.eval_mode else model, data)
        return model


class _InEvalMode(nn.Sequential):
    def train(self, mode: bool = True) -> "_InEvalMode":
        self.training = mode
        return self
