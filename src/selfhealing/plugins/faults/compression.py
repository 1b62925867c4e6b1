"""Faults that an owner chooses, to make a model smaller. The weights stay floating-point."""

from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from selfhealing.api.fault import Fault
from selfhealing.api.options import Number


class Rounding(Fault):
    """Rounds to 2^bits − 1 even levels around zero, which span each output's weights."""

    strength: ClassVar[str] = "bits"
    is_random: ClassVar[bool] = False
    bits: int = Field(default=4, ge=2, le=16)
    """Bits for each weight."""
    group: PositiveInt | None = None
    """How many of an output's weights share a step. The default is all of them."""
    activations: int | None = Field(default=None, ge=2, le=16)
    """Bits for each layer's input, with a step for each sample, or each token."""

    def damaged(self, weight: Tensor) -> Tensor:
        groups = weight.split(self.group or weight.shape[1], 1)
        return torch.cat([rounded(group, self.bits, (1,)) for group in groups], 1)

    def apply(self, model: nn.Module) -> None:
        super().apply(model)
        for layer in self.layers(model) if self.activations else ():
            layer.register_forward_pre_hook(partial(_round_input, self.activations))


def rounded(values: Tensor, bits: int, axes: tuple[int, ...]) -> Tensor:
    """Round with one step along `axes`, which takes the largest magnitude to the last level."""
    largest = values.abs().amax(axes, keepdim=True)
    step: Tensor = largest.where(largest > 0, 1) / (2 ** (bits - 1) - 1)
    return torch.round(values / step) * step


def _round_input(bits: Any, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not args or not isinstance(args[0], Tensor):
        return None
    is_convolution = isinstance(layer, nn.modules.conv._ConvNd)
    axes = tuple(range(1, args[0].ndim)) if is_convolution else (-1,)
    return rounded(args[0], bits, axes), *args[1:]


class Pruning(Fault):
    """Magnitude pruning, layer by layer."""

    strength: ClassVar[str] = "share"
    is_random: ClassVar[bool] = False
    share: Number = Field(default=0.5, ge=0, le=1)
    """The share of each layer's weights that become zero."""

    def damaged(self, weight: Tensor) -> Tensor:
        count = round(self.share * weight.numel())
        smallest = weight.abs().flatten().topk(count, largest=False, sorted=False).indices
        return weight.flatten().index_fill(0, smallest, 0).view_as(weight)
