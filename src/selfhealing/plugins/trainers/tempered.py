"""A trained model as fine-tuning sees it: less confident, and in bfloat16 where that is safe."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.fast import has_bfloat16, in_bfloat16
from selfhealing.api.errors import InputError
from selfhealing.api.scores import score_tensor
from selfhealing.api.task import PredictionTask
from selfhealing.api.tasks import Masks

_SPREAD = 1.25
"""The standard deviation of a sample's scores that the temperature aims for. A confident model's
loss under attack is so large that the quickest way down is to give one answer to everything."""
_MOST_ROUNDING = 0.25
"""bfloat16 may move the scores by this share of what the attack moves them by."""


class Tempered(nn.Module):
    """Divides the model's scores by a temperature. That changes the loss, and no prediction."""

    def __init__(self, model: nn.Module, read: Callable[[Any], Tensor] | None) -> None:
        """Wrap `model`. `read` finds the class scores. Without it the output stays as it is."""
        super().__init__()
        self.model, self.read, self.temperature = model, read, 1.0
        self.uses_bfloat16 = False

    @classmethod
    def of(
        cls, model: nn.Module, task: PredictionTask, inputs: Tensor, temperature: float | None
    ) -> "Tempered":
        """Choose the temperature from the scores on `inputs`, unless it is given."""
        if not (task.class_scores or isinstance(task, Masks)):
            if temperature is not None:
                raise InputError("a temperature would change these answers: leave it out")
            return cls(model, None)
        view = cls(model, task.read)
        with torch.no_grad():
            spread = float(view(inputs).std(1).median().nan_to_num(0.0, 0.0))
        view.temperature = temperature or max(1.0, spread / _SPREAD)
        return view

    @torch.no_grad()
    def try_bfloat16(self, inputs: Tensor, attacked: Tensor) -> None:
        """Compute in bfloat16 from now on, if that is quicker and leaves the attack visible."""
        if not has_bfloat16(inputs.device):
            return
        clean_scores, attacked_scores = self._scores(inputs), self._scores(attacked)
        self.uses_bfloat16 = True
        try:
            rounding = (self._scores(attacked) - attacked_scores).norm()
        except (RuntimeError, TypeError):  # an operation that has no bfloat16 form
            rounding = clean_scores.new_tensor(torch.inf)
        attack_effect = (attacked_scores - clean_scores).norm()
        self.uses_bfloat16 = bool(rounding < _MOST_ROUNDING * attack_effect)

    def _scores(self, inputs: Tensor) -> Tensor:
        return score_tensor(self(inputs)).float()

    def forward(self, inputs: Tensor) -> Any:
        with in_bfloat16(inputs.device) if self.uses_bfloat16 else nullcontext():
            output = self.model(inputs)
        if self.read is None:
            return output
        return self.read(output) / self.temperature
