"""ONNX's common operators in torch. Each takes its node's attributes, and then its inputs.

Rare attributes are left out. That is safe, since a conversion is used only where it agrees with
ONNX Runtime, and never decides whether a sample is right.
"""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.nn import functional

Attributes = dict[str, Any]
_TYPES = {1: torch.float32, 2: torch.uint8, 3: torch.int8, 6: torch.int32, 7: torch.int64}
_TYPES |= {9: torch.bool, 10: torch.float32, 11: torch.float64}


def tensor_of(proto: onnx.TensorProto) -> Tensor:
    """Half precision becomes single, in which the gradient is more exact."""
    values = onnx.numpy_helper.to_array(proto)
    wide = values.dtype.kind == "V" or values.dtype == "float16"
    return torch.tensor(values.astype("float32") if wide else values)


def _axes(a: Attributes, given: Tensor | None) -> Any:
    """An attribute in older operator sets, and an input in newer ones."""
    return a.get("axes") if given is None else given.reshape(-1).tolist()


def _padded(a: Attributes, x: Tensor, kernel: Any, fill: float = 0) -> tuple[Tensor, list[int]]:
    """`x` and the even padding that is left to torch."""
    rank = len(kernel)
    pads = a.get("pads", [0] * 2 * rank)
    if a.get("auto_pad", "").startswith("SAME"):
        sizes = zip(x.shape[2:], kernel, a.get("strides", [1] * rank), strict=True)
        totals = [max(0, (-(-n // step) - 1) * step + k - n) for n, k, step in sizes]
        halves = [t // 2 for t in totals], [t - t // 2 for t in totals]
        pads = [n for half in halves[:: 1 if "UPPER" in a["auto_pad"] else -1] for n in half]
    if pads[:rank] == pads[rank:]:
        return x, pads[:rank]
    return functional.pad(x, _last_first(pads), value=fill), [0] * rank


def _last_first(pads: list[int]) -> list[int]:
    rank = len(pads) // 2
    return [n for axis in reversed(range(rank)) for n in (pads[axis], pads[rank + axis])]


def _conv(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    x, pads = _padded(a, x, weight.shape[2:])
    run = getattr(functional, f"conv{x.ndim - 2}d")
    return run(x, weight, bias, a.get("strides", 1), pads, a.get("dilations", 1), a.get("group", 1))


def _conv_transpose(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    run, pads = getattr(functional, f"conv_transpose{x.ndim - 2}d"), a.get("pads", [0] * x.ndim)
    rest = a.get("output_padding", 0), a.get("group", 1), a.get("dilations", 1)
    return run(x, weight, bias, a.get("strides", 1), pads[: x.ndim - 2], *rest)


def _pool(kind: str, a: Attributes, x: Tensor) -> Any:
    x, pads = _padded(a, x, a["kernel_shape"], -torch.inf if kind == "max" else 0)
    own = {"count_include_pad": bool(a.get("count_include_pad"))} if kind == "avg" else {}
    run = getattr(functional, f"{kind}_pool{x.ndim - 2}d")
    return run(
        x, a["kernel_shape"], a.get("strides", 1), pads, ceil_mode=bool(a.get("ceil_mode")), **own
    )


def _gemm(a: Attributes, x: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    x, weight = x.T if a.get("transA") else x, weight if a.get("transB") else weight.T
    product = functional.linear(x, weight)
    product = product if a.get("alpha", 1) == 1 else a["alpha"] * product
    return product if bias is None else product + a.get("beta", 1) * bias


def _reduce(run: Any, a: Attributes, x: Tensor, axes: Tensor | None = None) -> Any:
    return run(x, dim=_axes(a, axes) or list(range(x.ndim)), keepdim=bool(a.get("keepdims", 1)))


def _slice(a: Attributes, x: Tensor, *given: Any) -> Tensor:
    lists: list[Any] = [None if each is None else each.tolist() for each in (*given, None, None)]
    starts, ends, axes, steps = (
        lists[:4] if given else (a["starts"], a["ends"], a.get("axes"), None)
    )
    for at, axis in enumerate(axes or range(len(starts))):
        kept = range(x.shape[axis])[starts[at] : ends[at] : steps[at] if steps else 1]
        if kept.step == 1:
            x = x.narrow(axis, kept.start, len(kept))
        else:
            x = x.index_select(axis, torch.tensor(kept, device=x.device).long())
    return x


def _pad(a: Attributes, x: Tensor, pads: Any = None, value: Any = None) -> Tensor:
    sizes, mode = (
        _last_first(a["pads"] if pads is None else pads.tolist()),
        a.get("mode", "constant"),
    )
    if mode == "constant":
        return functional.pad(x, sizes, value=float(a.get("value", 0) if value is None else value))
    return functional.pad(
        x, sizes[:-4], {"edge": "replicate", "wrap": "circular"}.get(mode) or mode
    )


def _resize(
    a: Attributes, x: Tensor, _roi: Any = None, scales: Any = None, sizes: Any = None
) -> Any:
    size = (torch.tensor(x.shape).to(scales) * scales).long() if sizes is None else sizes
    mode = {"linear": ("linear", "bilinear", "trilinear")[x.ndim - 3], "cubic": "bicubic"}.get(
        a.get("mode", "")
    )
    corners = a.get("coordinate_transformation_mode") == "align_corners" if mode else None
    return functional.interpolate(x, size.tolist()[2 - x.ndim :], None, mode or "nearest", corners)


def _unsqueeze(a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    given = _axes(a, axes)
    return reduce(torch.unsqueeze, sorted(n % (x.ndim + len(given)) for n in given), x)


def _split(a: Attributes, x: Tensor, sizes: Tensor | None = None) -> Any:
    given, axis = a.get("split") if sizes is None else sizes.tolist(), a.get("axis", 0)
    return x.split(given, axis) if given else x.chunk(a["outputs"], axis)


def _gather(a: Attributes, x: Tensor, places: Tensor) -> Tensor:
    leading: list[Any] = [slice(None)] * (a.get("axis", 0) % x.ndim)
    return x[(*leading, places.long())]


def _clip(a: Attributes, x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    low, high = a.get("min", low), a.get("max", high)
    return x if low is None and high is None else x.clamp(low, high)


def _along(a: Attributes, values: Any, x: Tensor) -> Any:
    """A scale or zero point for each channel, shaped to broadcast."""
    if values is None or values.numel() == 1:
        return 0 if values is None else values.float()
    return values.float().reshape(-1, *[1] * (x.ndim - 1 - a.get("axis", 1) % x.ndim))


def _quantize(a: Attributes, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Any:
    """It stays in float, where the suite can pass a gradient through the rounding."""
    kind = torch.iinfo(torch.uint8 if zero is None else zero.dtype)
    return ((x / _along(a, scale, x)).round() + _along(a, zero, x)).clamp(kind.min, kind.max)


def _dynamic_quantize(a: Attributes, x: Tensor) -> Any:
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = ((high - low) / 255).clamp(min=1e-30)
    return _quantize(a, x, scale, zero := (-low / scale).round().byte()), scale, zero


def _on_integers(run: Any, a: Attributes, x: Tensor, weight: Tensor, *zeros: Any) -> Any:
    first, second = [*zeros, 0, 0][:2]
    return run(a, x.float() - first, weight.float() - second)


def _without_attributes(run: Callable[..., Any], _a: Attributes, *inputs: Any) -> Any:
    return run(*inputs)


_SAME_NAME = "Abs Add Ceil Cos Erf Exp Floor Greater Less Log MatMul Mul Neg Pow Reciprocal Relu"
_SAME_NAME += " Round Sigmoid Sign Sin Sqrt Sub Tanh Where"
_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Not")},
    **{
        name: getattr(functional, name.lower())
        for name in ("Softplus", "HardSwish", "Mish", "Selu")
    },
    **dict.fromkeys(("Identity", "Dropout"), lambda x, *_: x),
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "IsNaN": torch.isnan,
    "Div": lambda x, y: torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc"),
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Sum": lambda *parts: reduce(torch.add, parts),
    "PRelu": lambda x, slope: x.relu() - slope * (-x).relu(),
    "CastLike": lambda x, like: x.to(like.dtype),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Tile": lambda x, counts: x.repeat(counts.tolist()),
    "Range": lambda *ends: torch.arange(*(each.item() for each in ends)),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
}
_REDUCTIONS = {"Mean": torch.mean, "Sum": torch.sum, "Max": torch.amax, "Min": torch.amin}
_REDUCTIONS |= {"L2": torch.linalg.vector_norm, "LogSumExp": torch.logsumexp}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(_without_attributes, run) for name, run in _PLAIN.items()},
    **{f"Reduce{name}": partial(_reduce, run) for name, run in _REDUCTIONS.items()},
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "avg"),
    "Gemm": _gemm,
    "Slice": _slice,
    "Pad": _pad,
    "Resize": _resize,
    "Unsqueeze": _unsqueeze,
    "Split": _split,
    "Gather": _gather,
    "Clip": _clip,
    "QuantizeLinear": _quantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "DequantizeLinear": lambda a, x, scale, zero=None: (
        (x - _along(a, zero, x)) * _along(a, scale, x)
    ),
    "MatMulInteger": partial(_on_integers, lambda _a, x, weight: x @ weight),
    "ConvInteger": partial(_on_integers, _conv),
    "Squeeze": lambda a, x, axes=None: x.squeeze(*[n] if (n := _axes(a, axes)) else []),
    "Reshape": lambda a, x, shape: x.reshape(
        [n or x.shape[at] for at, n in enumerate(shape.tolist())]
    ),
    "Flatten": lambda a, x: x.reshape(prod(x.shape[: a.get("axis", 1)]), -1),
    "Transpose": lambda a, x: x.permute(a.get("perm", [*range(x.ndim)][::-1])),
    "Concat": lambda a, *parts: torch.cat(parts, a["axis"]),
    "Shape": lambda a, x: torch.tensor(x.shape[a.get("start", 0) : a.get("end")]),
    "Cast": lambda a, x: x.to(_TYPES[a["to"]]),
    "Constant": lambda a: torch.as_tensor(next(a[key] for key in a if key.startswith("value"))),
    "ConstantOfShape": lambda a, shape: a.get("value", torch.zeros(1))[0].expand(shape.tolist()),
    "Softmax": lambda a, x: x.softmax(a.get("axis", -1 if a["opset"] >= 13 else 1)),
    "LogSoftmax": lambda a, x: x.log_softmax(a.get("axis", -1 if a["opset"] >= 13 else 1)),
    "LeakyRelu": lambda a, x: functional.leaky_relu(x, a.get("alpha", 0.01)),
    "Elu": lambda a, x: functional.elu(x, a.get("alpha", 1.0)),
    "Gelu": lambda a, x: functional.gelu(x, approximate=a.get("approximate", "none")),
    "HardSigmoid": lambda a, x: (a.get("alpha", 0.2) * x + a.get("beta", 0.5)).clamp(0, 1),
    "BatchNormalization": lambda a, x, scale, shift, mean, variance: functional.batch_norm(
        x, mean, variance, scale, shift, eps=a.get("epsilon", 1e-5)
    ),
    "InstanceNormalization": lambda a, x, scale, shift: functional.instance_norm(
        x, weight=scale, bias=shift, eps=a.get("epsilon", 1e-5)
    ),
    "LayerNormalization": lambda a, x, scale, shift=None: functional.layer_norm(
        x, x.shape[a.get("axis", -1) :], scale, shift, a.get("epsilon", 1e-5)
    ),
}
