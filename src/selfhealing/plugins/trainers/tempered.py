"""A trained model as fine-tuning sees it: less confident, and in bfloat16 where that is safe."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.fast import has_bfloat16, in_bfloat16
from selfhealing.api.errors import InputError
from selfhealing.api.scores import score_tensor
from selfhealing.api.tasks import Amounts, criterion_for

_SPREAD = 1.25
"""The standard deviation of a sample's scores that the temperature aims for. A confident model's
loss under attack is so large that the quickest way down is to give one answer to everything."""
_MOST_ROUNDING = 0.25
"""bfloat16 may move the scores by this share of what the attack moves them by."""


class Tempered(nn.Module):
    """The model's scores over a temperature. That changes the loss, and no prediction."""

    def __init__(self, model: nn.Module, read: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.model, self.read, self.temperature = model, read, 1.0
        self.mixed = False

    @classmethod
    def of(
        cls, model: nn.Module, inputs: Tensor, labels: Tensor, temperature: float | None
    ) -> "Tempered":
        if isinstance(criterion := criterion_for(labels), Amounts):
            if temperature is not None:
                raise InputError("a temperature would change a regressor's answers: leave it out")
            return cls(model, lambda output: score_tensor(output).to(labels.dtype))
        view = cls(model, criterion.read)
        with torch.no_grad():
            spread = float(view(inputs).std(1).median().nan_to_num(0.0, 0.0))
        view.temperature = temperature or max(1.0, spread / _SPREAD)
        return view

    @torch.no_grad()
    def try_bfloat16(self, inputs: Tensor, attacked: Tensor) -> None:
        """Compute in bfloat16 from now on, if that is quicker and leaves the attack visible."""
        if not has_bfloat16(inputs.device):
            return
        clean, moved = self(inputs), self(attacked)
        self.mixed = True
        try:
            rounding = (self(attacked) - moved).norm()
        except (RuntimeError, TypeError):  # an operation that has no bfloat16 form
            rounding = clean.new_tensor(torch.inf)
        self.mixed = bool(rounding < _MOST_ROUNDING * (moved - clean).norm())

    def forward(self, inputs: Tensor) -> Tensor:
        with in_bfloat16(inputs.device) if self.mixed else nullcontext():
            scores = self.read(self.model(inputs))
        return scores / self.temperature
