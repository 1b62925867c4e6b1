"""Batches of any modality: joining them, choosing their size, and trying one on a model."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.state import in_eval_mode
from selfhealing.api.data import Samples
from selfhealing.api.scores import main_tensor, placement
from selfhealing.api.tensors import AnyTensors, called, concatenated, values_per_sample

AnyBatch = tuple[Any, Tensor | None]
"""Inputs of any modality, which are tensors or a list, and their labels."""


def joined(parts: Sequence[Any]) -> Any:
    """Join several batches into one."""
    return concatenated(parts) if isinstance(parts[0], AnyTensors) else [*chain(*parts)]


def batch_size_for(inputs: AnyTensors) -> int:
    """Return a batch size that keeps the device busy, and is smaller for large inputs."""
    most_samples, most_values = (128, 2**20) if inputs.device.type == "cpu" else (512, 2**24)
    return max(4, min(most_samples, most_values // values_per_sample(inputs)))


def first_outputs(model: nn.Module, samples: Samples, unpack: bool = False) -> Tensor | None:
    """Return the output on two samples. It depends on all that the model calls, trained or not.

    A user's own model needs `unpack`, to get several inputs as several arguments.
    """
    inputs = samples.take(slice(2))[0].to(*placement(model))
    with torch.no_grad(), in_eval_mode(model):
        return main_tensor(called(model, inputs) if unpack else model(inputs))
