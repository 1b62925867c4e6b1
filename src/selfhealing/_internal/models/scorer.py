"""A user's module as a plain function from inputs to scores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from selfhealing._internal.models.probabilities import gives_probabilities
from selfhealing._internal.torch.memory import is_out_of_memory
from selfhealing._internal.torch.state import own_random_stream
from selfhealing.api.errors import InputError, brief
from selfhealing.api.scores import (
    class_scores,
    is_map,
    main_tensor,
    pixel_scores,
    placement,
    score_tensor,
)
from selfhealing.api.tensors import AnyTensors, called, concatenated, parts_of


def run_checked(model: nn.Module, inputs: AnyTensors) -> Any:
    """Run the model on a copy of `inputs`, or say in one line why they don't fit it."""
    try:
        with own_random_stream(inputs.device):
            return called(model, inputs.to(placement(model)[1] or inputs.dtype, copy=True))
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        shape = " and ".join(str(tuple(part.shape)) for part in parts_of(inputs).values())
        raise InputError(f"the model fails on inputs of shape {shape}: {brief(error)}") from error


@dataclass(frozen=True)
class Scorer:
    """Calls `model` on a copy of its input, since a model may work in place."""

    model: nn.Module
    classes: int
    """The number of columns of the scores."""
    dtype: torch.dtype
    read: Callable[[Any], Tensor]
    """Finds the scores in what the model returned."""
    form: Literal["classes", "pixels", "other"]
    """Whether those are class scores for each sample, class scores for each pixel, or neither."""
    threshold: float = 0.0
    """For a head with one output: 0 if it is a logit, 0.5 if it is a probability."""

    @classmethod
    def reading(
        cls, model: nn.Module, inputs: AnyTensors, read: Callable[[Any], Tensor]
    ) -> "Scorer":
        """Make the scorer of a task whose scores are no class scores."""
        inputs = _few_inputs(inputs)
        scores = _checked_scores(read(run_checked(model, inputs)), inputs)
        return cls(model, scores.shape[1], placement(model)[1] or inputs.dtype, read, "other")

    @classmethod
    def probe(cls, model: nn.Module, inputs: AnyTensors) -> "Scorer":
        """Make the scorer of a classifier or a segmenter, from its output on a few inputs."""
        inputs = _few_inputs(inputs)
        output, dtype = run_checked(model, inputs), placement(model)[1] or inputs.dtype
        form: Literal["classes", "pixels"] = "pixels" if is_map(output) else "classes"
        read = pixel_scores if form == "pixels" else class_scores
        scores = _checked_scores(read(output), inputs)
        raw = score_tensor(main_tensor(output) if form == "pixels" else output)
        if raw.numel() == scores.numel():
            return cls(model, scores.shape[1], dtype, read, form)
        # A single output stands for two classes.
        if not raw.is_floating_point():
            raise InputError("the model must return class scores, not predicted labels")
        score_one_output = partial(_first_pixel, model) if form == "pixels" else model
        threshold = 0.5 if gives_probabilities(score_one_output, inputs.to(dtype)) else 0.0
        return cls(model, 2, dtype, partial(read, threshold=threshold), form, threshold)

    def __call__(self, inputs: AnyTensors) -> Tensor:
        return self.through(self.model, inputs)

    def through(self, run: Callable[..., Any], inputs: AnyTensors) -> Tensor:
        """Return the scores from `run`, which stands in for the model."""
        if len(inputs) == 1:  # a model that ends in `squeeze()` would drop its batch axis
            return self.through(run, concatenated([inputs, inputs]))[:1]
        with own_random_stream(inputs.device):
            return self.read(called(run, inputs.to(self.dtype, copy=True)))


def _first_pixel(model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Return class 1's score at the first pixel, which stands for those of the whole map."""
    return pixel_scores(model(*args, **kwargs))[:, 1].flatten(1)[:, :1]


def _few_inputs(inputs: AnyTensors) -> AnyTensors:
    """Return two to four of the inputs: a model that ends in `squeeze()` needs two."""
    return inputs[:4] if len(inputs) > 1 else concatenated([inputs, inputs])


def _checked_scores(scores: Tensor, inputs: AnyTensors) -> Tensor:
    if len(scores) != len(inputs):
        raise InputError(f"the model gave {len(scores)} rows of scores for {len(inputs)} inputs")
    return scores
