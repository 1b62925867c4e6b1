"""Batch-norm adaptation (Schneider et al., 2020)."""

from functools import partial
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin


class BatchNorm(Plugin):
    """Normalises by the statistics of the batch at hand, so an answer depends on batch mates."""

    prior: Number = Field(default=4, ge=0)
    """How many samples the training statistics count for. A mixed stream does better with more."""

    def defend(self, model: nn.Module, data: Splits) -> nn.Module:
        if not use_batch_statistics(model, self.prior):
            raise InputError("the model has no BatchNorm layer with running statistics")
        return model


def use_batch_statistics(model: nn.Module, prior: float, per_batch: bool = False) -> bool:
    """Change `model` in place, and say whether it had a layer to change.

    With `per_batch`, a whole batch counts as one sample beside the `prior`.
    """
    norms = (each for each in model.modules() if isinstance(each, _BatchNorm))
    layers = [each for each in norms if each.running_mean is not None]
    for layer in layers:
        layer.register_forward_pre_hook(partial(_restandardised, prior, per_batch))
    return bool(layers)


def _restandardised(
    prior: float, per_batch: bool, layer: Any, args: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """The input that the layer's stored statistics normalise as the mixed ones would this one.

    So a subclass keeps its own `forward`, and gradients pass through the batch's statistics.
    """
    x, axes = args[0], [0, *range(2, args[0].ndim)]
    if x.numel() <= x.shape[1]:  # one value has no spread
        return args
    mean = x.mean(axes, keepdim=True)
    variance = (x - mean).square().mean(axes, keepdim=True)
    old_mean, old_variance = layer.running_mean.view_as(mean), layer.running_var.view_as(mean)
    share = prior / (prior + (1 if per_batch else len(x)))
    mean, variance = mean.lerp(old_mean, share), variance.lerp(old_variance, share)
    scale = ((old_variance + layer.eps) / (variance + layer.eps)).sqrt()
    return torch.addcmul(old_mean - mean * scale, x, scale), *args[1:]
