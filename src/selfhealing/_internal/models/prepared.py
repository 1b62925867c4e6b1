"""A model together with the preprocessing and the class names that were published with it."""

from collections.abc import Callable
from dataclasses import dataclass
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


def _listed(given: Any) -> Any:
    return None if given is None else np.ravel(np.asarray(given, dtype=object)).tolist()


class Normalisation(Options):
    mean: Annotated[tuple[Number, ...] | None, BeforeValidator(_listed)] = None
    """Subtracted from inputs inside the model: one number, or one for each channel or feature."""
    std: Annotated[tuple[Annotated[Number, Field(gt=0)], ...] | None, BeforeValidator(_listed)] = (
        None
    )
    """What inputs are then divided by."""

    @model_validator(mode="after")
    def _both(self) -> "Normalisation":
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
        """`network` under these conventions, which overrule the `published` ones."""
        given = {name: getattr(self, name) for name in Conventions.model_fields}
        stated = {name: each for name, each in given.items() if each is not None}
        inner = preparation_of(network)  # what goes by the outermost model must stay in sight
        kept = {"labels": inner.labels, "geometry": inner.geometry, "shape": inner.shape}
        preparation = Preparation(**{**kept, **published, **stated})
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
    """Takes raw inputs, so budgets stay in the data's units. It shares the network's weights.

    Its submodules and weights have the names that they have in the network.
    """

    def __init__(self, network: nn.Module, preparation: Preparation) -> None:
        super().__init__()
        self._parts = network, preparation  # in a tuple, the network doesn't become a submodule
        self._fixed_batch, self.training = _fixed_batch(network), network.training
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
        network, how = self._parts
        for name, buffer in self.named_buffers(recurse=False):  # `to` replaces only ours
            own = getattr(network, name)
            if (own.device, own.dtype) != (buffer.device, buffer.dtype):
                setattr(network, name, buffer)
        inputs = _normalised(inputs, how)
        if size := self._fixed_batch:
            rows = torch.arange(-(-len(inputs) // size) * size, device=inputs.device) % len(inputs)
            outputs = [named_output(network(part), how.scores) for part in inputs[rows].split(size)]
            output = torch.cat([score_tensor(each) for each in outputs])[: len(inputs)]
        else:
            output = named_output(network(inputs, *others, **named), how.scores)
        return _logits(score_tensor(output)) if how.probabilities else output


def runnable(model: nn.Module) -> nn.Module:
    """`model`, made to take any number of samples if `torch.export` fixed that number."""
    return Prepared(model, Preparation()) if _fixed_batch(model) else model


def preparation_of(model: nn.Module) -> Preparation:
    return model.preparation if isinstance(model, Prepared) else Preparation()


def config_of(model: nn.Module) -> Any:
    """The Hugging Face config of `model`, or of the network that it wraps. None if it has none."""
    while not hasattr(model, "config") and isinstance(model, nn.Module):
        model = getattr(model, "unprepared", getattr(model, "model", None))  # type: ignore[assignment]
    return getattr(model, "config", None)


def along_channels(values: tuple[float, ...], inputs: Tensor) -> Tensor:
    """`values`, shaped to broadcast over the channels or features of a batch."""
    if len(values) not in (1, inputs.shape[1]):
        raise InputError(
            f"mean and std have {len(values)} values, but inputs of shape "
            f"{tuple(inputs.shape[1:])} have {inputs.shape[1]} on their first axis"
        )
    return inputs.new_tensor(values).reshape(-1, *[1] * (inputs.ndim - 2))


def _normalised(inputs: Tensor, how: Preparation) -> Tensor:
    if how.shape is not None and inputs.shape[1:] != how.shape:
        raise InputError(
            f"the model takes inputs of shape {how.shape}, not {tuple(inputs.shape[1:])}: "
            "give the data as a path, so that it is resized as the model's publisher does"
        )
    if how.channels is not None and list(how.channels) != sorted(how.channels):
        inputs = inputs[:, list(how.channels)]
    if how.mean is None or how.std is None:
        return inputs
    return (inputs - along_channels(how.mean, inputs)) / along_channels(how.std, inputs)


def _logits(probabilities: Tensor) -> Tensor:
    """The inverse of a softmax or, for a single output, of a sigmoid."""
    least = torch.finfo(probabilities.dtype).tiny
    logs = probabilities.clamp(min=least).log()
    one_map = probabilities.ndim == 3 and probabilities.shape[2] > 1
    single = one_map or probabilities.shape[1:2] in ((), (1,))
    return logs - (1 - probabilities).clamp(min=least).log() if single else logs


def _fixed_batch(model: nn.Module) -> int | None:
    if not isinstance(model, torch.fx.GraphModule):
        return None
    examples = [node.meta.get("val") for node in model.graph.nodes if node.op == "placeholder"]
    size = examples[0].shape[0] if len(examples) == 1 and isinstance(examples[0], Tensor) else None
    return size if isinstance(size, int) else None
