"""Backward passes with the activations' slopes averaged over nearby values.

A unit that is off at one point may be on elsewhere in the ball. Its exact gradient is then zero,
and an attack never learns that it could be switched on. The forward pass doesn't change.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.torch.intercept import Intercept
from selfhealing.api.attack import Forward
from selfhealing.harness.evaluation.suite.surrogates import WEIGHTED

_ACTIVATIONS = {"relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu"}
_ACTIVATIONS |= {"mish", "softplus", "tanh", "sigmoid", "hardtanh", "hardsigmoid", "hardswish"}
_ACTIVATIONS |= {"clamp", "clamp_min", "clip", "threshold", "softshrink", "hardshrink", "softsign"}
_SPREAD_FROM = 16
"""The number of samples on which a layer's spread is measured."""


class _Softened(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, values: Tensor, activation: Callable[[Tensor], Tensor] | None, width: Tensor
    ) -> Tensor:
        if activation is None:  # a ReLU
            context.slope = (values / width).sigmoid_()
            return values.relu()
        context.slope = (activation(values + 2 * width) - activation(values - 2 * width)) / (
            4 * width
        )
        return activation(values.clone())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.slope, None, None


class _Soften(Intercept):
    def __init__(self, width: float, layers: float) -> None:
        super().__init__()
        self.width, self.left, self.weighted = width, layers, False

    def handle(self, name: str, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        plain = name.strip("_")
        self.weighted |= plain in WEIGHTED
        values = args[0] if args and plain in _ACTIVATIONS else None
        flows = isinstance(values, Tensor) and values.requires_grad and values.ndim > 1
        if not (flows and self.weighted and self.left > 0 and torch.is_grad_enabled()):
            return run(*args)
        self.left -= 1
        few = args[0].detach()[:_SPREAD_FROM]
        axes = (0, 2, 3) if few.ndim == 4 and few[0, 0].numel() > 1 else None
        width = (self.width * few.std(axes, correction=0, keepdim=True)).clamp(min=1e-12)
        activation = None if plain == "relu" else lambda shifted: run(shifted, *args[1:])
        result = _Softened.apply(args[0], activation, width)  # type: ignore[no-untyped-call,unused-ignore]
        return args[0].copy_(result) if name.endswith("_") else result


def softened(forward: Forward, width: float, layers: float) -> Forward:
    """Soften the first `layers` activations of `forward`, by `width` times their spread."""

    def soft(inputs: Tensor) -> Any:
        with _Soften(width, layers):
            return forward(inputs)

    return soft
