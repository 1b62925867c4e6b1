"""A model together with the preprocessing and the class names that were published with it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image
from pydantic import BeforeValidator, Field, StrictInt, model_validator
from torch import Tensor, nn

from selfhealing._internal.torch.state import set_mode
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Options
from selfhealing.api.scores import named_output, score_tensor

Geometry = Callable[[Image.Image], Tensor]
"""Resizes and crops a picture as a model's publisher does, to (channels, height, width) bytes."""


def _as_flat_list(values: Any) -> Any:
    return None if values is None else np.ravel(np.asarray(values, dtype=object)).tolist()


class Normalisation(Options):
    mean: Annotated[tuple[Number, ...] | None, BeforeValidator(_as_flat_list)] = None
    """Subtracted from inputs inside the model: one number, or one for each channel or feature."""
    std: Annotated[
        tuple[Annotated[Number, Field(gt=0)], ...] | None, BeforeValidator(_as_flat_list)
    ] = None
    """What inputs are then divided by."""

    @model_validator(mode="after")
    def _check_both_given(self) -> "Normalisation":
        if (self.mean is None) != (self.std is None):
            raise ValueError("give both mean and std")
        return self


class Normalise(nn.Module):
    """(x − mean)/std. Being part of the model, it leaves budgets in the data's own units."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) / self.std


class Conventions(Normalisation):
    """What a model's weights don't say about its inputs and outputs."""

    scores: StrictInt | str | None = None
    """Where it returns several tensors, the position or the name of the class scores."""
    probabilities: bool = False
    """Whether the scores are probabilities. A final sigmoid or softmax is found without it."""
    labels: tuple[str, ...] | None = None
    """The name of each of its outputs, in order. The data's classes are matched to them."""

    def applied(self, network: nn.Module, **published: Any) -> nn.Module:
        """Return `network` under these conventions, which overrule the `published` ones."""
        options = {name: getattr(self, name) for name in Conventions.model_fields}
        stated = {name: value for name, value in options.items() if value is not None}
        # Callers read these from the outermost model, so they are carried over from an inner one.
        inner = preparation_of(network)
        inherited = {"labels": inner.labels, "geometry": inner.geometry, "shape": inner.shape}
        preparation = Preparation(**{**inherited, **published, **stated})
        return runnable(network) if preparation == Preparation() else Prepared(network, preparation)


@dataclass(frozen=True)
class Preparation:
    """`Conventions`, and what only a publisher's own processor can tell."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    scores: int | str | None = None
    probabilities: bool = False
    labels: tuple[str, ...] | None = None
    channels: tuple[int, ...] | None = None
    """The order in which the network takes red, green and blue."""
    geometry: Geometry | None = None
    """It is applied once, when a picture is read, and so isn't part of the forward pass."""
    shape: tuple[int, ...] | None = None
    """The shape that `geometry` gives, if that is always the same."""


class Prepared(nn.Module):
    """A network behind its preprocessing, whose weights it shares.

    It takes raw inputs, so budgets stay in the data's units. Its submodules and weights have the
    names that they have in the network.
    """

    def __init__(self, network: nn.Module, preparation: Preparation) -> None:
        super().__init__()
        self._parts = network, preparation  # in a tuple, the network doesn't become a submodule
        self._fixed_batch_size, self.training = _fixed_batch_size(network), network.training
        for name, child in network.named_children():
            self.add_module(name, child)
        for name, weight in network.named_parameters(recurse=False):
            self.register_parameter(name, weight)
        saved = network.state_dict()
        for name, buffer in network.named_buffers(recurse=False):
            self.register_buffer(name, buffer, persistent=name in saved)

    @property
    def unprepared(self) -> nn.Module:
        return self._parts[0]

    @property
    def preparation(self) -> Preparation:
        return self._parts[1]

    def train(self, mode: bool = True) -> "Prepared":
        set_mode(self.unprepared, mode)
        self.training = mode
        return self

    def forward(self, inputs: Tensor, *others: Any, **named: Any) -> Any:
        network, preparation = self._parts
        for name, buffer in self.named_buffers(recurse=False):  # `to` replaces only ours
            original = getattr(network, name)
            if (original.device, original.dtype) != (buffer.device, buffer.dtype):
                setattr(network, name, buffer)
        inputs = _normalised(inputs, preparation)
        if self._fixed_batch_size:
            batches = full_batches(len(inputs), self._fixed_batch_size, inputs.device)
            outputs = [named_output(network(inputs[rows]), preparation.scores) for rows in batches]
            output = torch.cat([score_tensor(part) for part in outputs])[: len(inputs)]
        else:
            output = named_output(network(inputs, *others, **named), preparation.scores)
        return as_logits(score_tensor(output)) if preparation.probabilities else output


def full_batches(count: int, batch_size: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return the rows of `count` samples in batches. The first samples fill up the last batch."""
    padded_count = ceil(count / batch_size) * batch_size
    rows = torch.arange(padded_count, device=device) % count
    return torch.split(rows, batch_size)


def runnable(model: nn.Module) -> nn.Module:
    """Return `model`, made to take any number of samples if `torch.export` fixed that number."""
    return Prepared(model, Preparation()) if _fixed_batch_size(model) else model


def preparation_of(model: nn.Module) -> Preparation:
    return model.preparation if isinstance(model, Prepared) else Preparation()


def config_of(model: nn.Module) -> Any:
    """Return the Hugging Face config of `model` or of the network that it wraps, or None."""
    while not hasattr(model, "config") and isinstance(model, nn.Module):
        model = getattr(model, "unprepared", getattr(model, "model", None))  # type: ignore[assignment]
    return getattr(model, "config", None)


def along_channels(values: tuple[float, ...], inputs: Tensor) -> Tensor:
    """Return `values`, shaped to broadcast over the channels or features of a batch."""
    if len(values) not in (1, inputs.shape[1]):
        raise InputError(
            f"mean and std have {len(values)} values, but inputs of shape "
            f"{tuple(inputs.shape[1:])} have {inputs.shape[1]} on their first axis"
        )
    return inputs.new_tensor(values).reshape(-1, *[1] * (inputs.ndim - 2))


def _normalised(inputs: Tensor, preparation: Preparation) -> Tensor:
    """Check the inputs' shape, order their channels, and apply the mean and std."""
    if preparation.shape is not None and inputs.shape[1:] != preparation.shape:
        raise InputError(
            f"the model takes inputs of shape {preparation.shape}, not {tuple(inputs.shape[1:])}: "
            "give the data as a path, so that it is resized as the model's publisher does"
        )
    if preparation.channels is not None and list(preparation.channels) != sorted(
        preparation.channels
    ):
        inputs = inputs[:, list(preparation.channels)]
    if preparation.mean is None or preparation.std is None:
        return inputs
    return (inputs - along_channels(preparation.mean, inputs)) / along_channels(
        preparation.std, inputs
    )


def as_logits(probabilities: Tensor) -> Tensor:
    """Invert a softmax or, for a single output, a sigmoid."""
    least = torch.finfo(probabilities.dtype).tiny
    logs = probabilities.clamp(min=least).log()
    one_map = probabilities.ndim == 3 and probabilities.shape[2] > 1
    single = one_map or probabilities.shape[1:2] in ((), (1,))
    return logs - (1 - probabilities).clamp(min=least).log() if single else logs


def _fixed_batch_size(model: nn.Module) -> int | None:
    """Return the batch size that `torch.export` fixed in the model's graph, if it did."""
    if not isinstance(model, torch.fx.GraphModule):
        return None
    examples = [node.meta.get("val") for node in model.graph.nodes if node.op == "placeholder"]
    size = examples[0].shape[0] if len(examples) == 1 and isinstance(examples[0], Tensor) else None
    return size if isinstance(size, int) else None
