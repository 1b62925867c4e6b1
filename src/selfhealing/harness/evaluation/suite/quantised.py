"""A quantised model's float twin: the same operations and weights, without integer kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def _weights(packed: Any) -> tuple[Tensor, Tensor | None]:
    """Return the float weight and the bias of a quantised layer's packed parameters."""
    weight, bias = packed.unpack() if hasattr(packed, "unpack") else packed.__getstate__()[0][:2]
    return weight.dequantize(), bias


def _linear(inputs: Tensor, packed: Any, *_: Any) -> Tensor:
    return functional.linear(inputs, *_weights(packed))


def _convolution(inputs: Tensor, packed: Any, *_: Any) -> Tensor:
    weight, bias = _weights(packed)
    stride, padding, dilation = packed.stride(), packed.padding(), packed.dilation()
    if inputs.ndim == 3:  # it is stored as a 2-d convolution of height 1
        stride, padding, dilation = stride[1], padding[1], dilation[1]
        weight = weight.flatten(2)
        return functional.conv1d(inputs, weight, bias, stride, padding, dilation, packed.groups())
    run = functional.conv2d if inputs.ndim == 4 else functional.conv3d
    return run(inputs, weight, bias, stride, padding, dilation, packed.groups())


def _recurrent(run: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that takes a quantised LSTM's or GRU's arguments, and calls `run`."""

    def layer(*args: Any) -> Any:
        cells_at = 3 if isinstance(args[3], list) else 2  # packed sequences bring their lengths
        parameters = []
        for cell in args[cells_at]:
            packed = cell.__getstate__()[0][4]
            input_weight, input_bias = _weights(packed[0])
            hidden_weight, hidden_bias = _weights(packed[1])
            parameters += [input_weight, hidden_weight, input_bias, hidden_bias]
        present = [tensor for tensor in parameters if tensor is not None]
        return run(*args[:cells_at], present, *args[cells_at + 1 :])

    return layer


_IN_FLOAT: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("quantize_per_tensor", "dequantize"), lambda values, *_: values),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    "linear": _linear,
    "add": lambda first, second, *_: first + second,
    "mul": lambda first, second, *_: first * second,
    "quantized_lstm": _recurrent(torch.lstm),
    "quantized_gru": _recurrent(torch.gru),
}
"""The float version of each quantised operation, by name."""


class Dequantised(TorchFunctionMode):
    """Runs each quantised operation inside the block in float instead."""

    def __init__(self) -> None:
        super().__init__()
        self.used = False
        """Whether the model has run a quantised operation."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if not (str(func).startswith("quantized.") or "quantize" in name):
            return func(*args, **(kwargs or {}))
        if name == "cat":
            return torch.cat(args[0], (kwargs or {}).get("dim", args[1] if args[1:] else 0))
        plain = name.removesuffix("_fp16").removesuffix("_dynamic")
        run = _IN_FLOAT.get(plain.removesuffix("_relu"))
        if run is None:
            return func(*args, **(kwargs or {}))
        self.used = True
        return run(*args).relu() if plain.endswith("_relu") else run(*args)


def dequantised(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Return `forward` with its quantised operations run in float."""

    def twin(inputs: Tensor) -> Tensor:
        with Dequantised():
            return forward(inputs)

    return twin
