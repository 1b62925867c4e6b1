"""A user's module as a plain function from inputs to scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from selfhealing._internal.models.probabilities import gives_probabilities
from selfhealing._internal.torch.memory import is_out_of_memory
from selfhealing._internal.torch.state import own_random_stream
from selfhealing.api.errors import InputError, brief
from selfhealing.api.scores import (
    amount_scores,
    class_scores,
    is_map,
    main_tensor,
    pixel_scores,
    placement,
    score_tensor,
)


def run_checked(model: nn.Module, inputs: Tensor) -> Any:
    """The model's output on a copy of `inputs`, or one line on why they don't fit it."""
    try:
        with own_random_stream(inputs.device):
            return model(inputs.to(placement(model)[1] or inputs.dtype, copy=True))
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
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
    form: Literal["classes", "amounts", "pixels"] = "classes"

    @classmethod
    def probe(cls, model: nn.Module, inputs: Tensor, amounts: bool = False) -> "Scorer":
        """Learn the form of the model's output from a few inputs."""
        inputs = inputs[:4] if len(inputs) > 1 else torch.cat([inputs, inputs])
        output = run_checked(model, inputs)
        dtype = placement(model)[1] or inputs.dtype
        form: Any = "amounts" if amounts else "pixels" if is_map(output) else "classes"
        plain = cls(model, 0, dtype, form=form)
        scores, raw = plain.read(output), main_tensor(output) if form == "pixels" else output
        if len(scores) != len(inputs):
            raise InputError(
                f"the model gave {len(scores)} rows of scores for {len(inputs)} inputs"
            )
        if amounts or score_tensor(raw).numel() == scores.numel():
            return replace(plain, classes=scores.shape[1])
        if not score_tensor(raw).is_floating_point():
            raise InputError("the model must return class scores, not predicted labels")
        one = model if form == "classes" else partial(_first_pixel, model)
        return cls(
            model, 2, dtype, 0.5 if gives_probabilities(one, inputs.to(dtype)) else 0.0, form
        )

    def read(self, output: Any) -> Tensor:
        """The scores in what the model returned."""
        if self.form == "amounts":
            return amount_scores(output)
        return (class_scores if self.form == "classes" else pixel_scores)(output, self.threshold)

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.through(self.model, inputs)

    def through(self, run: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
        """The scores from `run`, which stands in for the model."""
        if len(inputs) == 1:  # a model that ends in `squeeze()` would drop its batch axis
            return self.through(run, torch.cat([inputs, inputs]))[:1]
        with own_random_stream(inputs.device):
            return self.read(run(inputs.to(self.dtype, copy=True)))


def _first_pixel(model: nn.Module, inputs: Tensor) -> Tensor:
    return pixel_scores(model(inputs))[:, 1].flatten(1)[:, :1]
