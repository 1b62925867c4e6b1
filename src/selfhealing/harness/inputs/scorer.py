"""A user's module as a plain function from inputs to class scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._models.probabilities import gives_probabilities
from selfhealing.api.errors import InputError, brief
from selfhealing.api.scores import class_scores, placement, score_tensor
from selfhealing.harness.core.guard import own_random_stream


def run_checked(model: nn.Module, inputs: Tensor) -> Any:
    """The model's output on a copy of `inputs`, or one line on why they don't fit it."""
    try:
        with own_random_stream(inputs.device):
            return model(inputs.to(placement(model)[1] or inputs.dtype, copy=True))
    except (InputError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        shape = tuple(inputs.shape)
        raise InputError(f"the model fails on inputs of shape {shape}: {brief(error)}") from error


@dataclass(frozen=True)
class Scorer:
    """Calls `model` on a copy of its input, since a model may work in place."""

    model: nn.Module
    classes: int
    dtype: torch.dtype
    threshold: float = 0.0
    """For a head with one output: 0 if it is a logit, 0.5 if it is a probability."""

    @classmethod
    def probe(cls, model: nn.Module, inputs: Tensor) -> "Scorer":
        """Learn the form of the model's output from a few inputs."""
        inputs = inputs[:4] if len(inputs) > 1 else torch.cat([inputs, inputs])
        output = run_checked(model, inputs)
        scores, raw = class_scores(output), score_tensor(output)
        dtype = placement(model)[1] or inputs.dtype
        if len(scores) != len(inputs):
            raise InputError(
                f"the model gave {len(scores)} rows of scores for {len(inputs)} inputs"
            )
        if raw.numel() > len(inputs):
            return cls(model, scores.shape[1], dtype)
        if not raw.is_floating_point():
            raise InputError("the model must return class scores, not predicted labels")
        return cls(model, 2, dtype, 0.5 if gives_probabilities(model, inputs.to(dtype)) else 0.0)

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.through(self.model, inputs)

    def through(self, run: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
        """The scores from `run`, which stands in for the model."""
        if len(inputs) == 1:  # a model that ends in `squeeze()` would drop its batch axis
            return self.through(run, torch.cat([inputs, inputs]))[:1]
        with own_random_stream(inputs.device):
            return class_scores(run(inputs.to(self.dtype, copy=True)), self.threshold)
