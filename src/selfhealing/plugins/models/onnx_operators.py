"""ONNX's common operators in torch.

Each takes its node's inputs by position, and the attributes that it knows by keyword. A node with
any other attribute is refused. One that asks for `opset` or `outputs` gets its file's operator set
or its own number of outputs. Every operator here is held to ONNX's own node tests.
"""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from selfhealing.plugins.models import onnx_windows
from selfhealing.plugins.models.onnx_windows import Ints, Unsupported, last_axis_first

_TYPES = {1: torch.float32, 2: torch.uint8, 3: torch.int8, 5: torch.int16, 6: torch.int32}
_TYPES |= {7: torch.int64, 9: torch.bool, 10: torch.float16, 11: torch.float64}
_UNSIGNED = (4, 12, 13)
"""The further types that a tensor may have. torch has few operators on them."""


def tensor_of(proto: onnx.TensorProto) -> Tensor:
    """Half precision becomes single, in which the gradient is more exact."""
    if proto.data_type not in (*_TYPES, *_UNSIGNED):
        raise Unsupported(f"the type {onnx.TensorProto.DataType.Name(proto.data_type)}")
    tensor = torch.from_numpy(onnx.numpy_helper.to_array(proto).copy())
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def _listed(given: Tensor | None, attribute: Ints | None) -> Any:
    """Return what is an attribute in older operator sets, and an input in newer ones."""
    return attribute if given is None else given.reshape(-1).tolist()


def _gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = functional.linear(x.T if transA else x, weight if transB else weight.T)
    product = product if alpha == 1 else alpha * product
    return product if bias is None else product + beta * bias


def _reduce(
    run: Any,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axes: Ints | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Any:
    if not (axes := _listed(given, axes)) and noop_with_empty_axes:
        return run(x[..., None], dim=[-1], keepdim=False)
    return run(x, dim=axes or list(range(x.ndim)), keepdim=bool(keepdims))


def _position(
    run: Any, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Any:
    if select_last_index:
        return x.shape[axis] - 1 - run(x.flip(axis), axis, bool(keepdims))
    return run(x, axis, bool(keepdims))


def _softmax(run: Any, x: Tensor, *, opset: int, axis: int | None = None) -> Any:
    if opset >= 13:
        return run(x, -1 if axis is None else axis)
    # Before that, it took in all the axes from `axis` on.
    return run(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)


def _slice(
    x: Tensor,
    *given: Tensor | None,
    starts: Ints | None = None,
    ends: Ints | None = None,
    axes: Ints | None = None,
) -> Tensor:
    inputs = (*given, None, None, None, None)
    firsts, lasts, along, steps = map(_listed, inputs, (starts, ends, axes, None))
    for at, axis in enumerate(along or range(len(firsts))):
        first = max(firsts[at], -x.shape[axis])  # ONNX clamps it, even for a backward step
        kept = range(x.shape[axis])[first : lasts[at] : steps[at] if steps else 1]
        if kept.step == 1:
            x = x.narrow(axis, kept.start, len(kept))
        else:
            x = x.index_select(axis, torch.tensor(kept, device=x.device).long())
    return x


def _pad(
    x: Tensor,
    given: Tensor | None = None,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
    pads: Ints | None = None,
    value: float = 0.0,
) -> Tensor:
    sizes = np.zeros((2, x.ndim), int)
    sizes[:, _listed(axes, range(x.ndim))] = np.reshape(_listed(given, pads), (2, -1))
    if mode == "constant":
        number = value if fill is None else fill.item()
        return functional.pad(x, last_axis_first(sizes.ravel().tolist()), value=number)
    x = functional.pad(x, last_axis_first(sizes.clip(max=0).ravel().tolist()))
    for axis in np.flatnonzero((sizes > 0).any(0)).tolist():
        places = np.pad(np.arange(x.shape[axis]), sizes[:, axis].clip(min=0), mode)  # type: ignore[call-overload]
        x = x.index_select(axis, torch.from_numpy(places).to(x.device))
    return x


def _squeeze(x: Tensor, given: Tensor | None = None, *, axes: Ints | None = None) -> Tensor:
    return x.squeeze() if (axes := _listed(given, axes)) is None else x.squeeze(axes)


def _unsqueeze(x: Tensor, given: Tensor | None = None, *, axes: Ints | None = None) -> Tensor:
    new = _listed(given, axes)
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(new)) for axis in new), x)


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = enumerate(shape.tolist())
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


def _split(
    x: Tensor,
    given: Tensor | None = None,
    *,
    outputs: int,
    axis: int = 0,
    num_outputs: int | None = None,
    split: Ints | None = None,
) -> Any:
    return x.split(sizes, axis) if (sizes := _listed(given, split)) else x.chunk(outputs, axis)


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":  # the channels run fastest, and in torch the places within a block
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


def _space_to_depth(x: Tensor, *, blocksize: int) -> Any:
    blocks = functional.pixel_unshuffle(x, blocksize)
    return blocks.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)


def _gather(x: Tensor, places: Tensor, *, axis: int = 0) -> Tensor:
    leading: list[Any] = [slice(None)] * (axis % x.ndim)
    return x[(*leading, places.long())]


def _gather_elements(x: Tensor, places: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, places.long().where(places >= 0, places + x.shape[axis]))


def _gather_nd(x: Tensor, places: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise Unsupported("batch_dims")
    return x[places.unbind(-1)]


def _scatter_nd(x: Tensor, places: Tensor, values: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction not in ("none", "add"):
        raise Unsupported(f"reduction={reduction}")
    return x.index_put(places.unbind(-1), values, accumulate=reduction == "add")


def _top_k(x: Tensor, count: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """A stable sort, since of equal values ONNX takes the first."""
    ranked = x.sort(dim=axis, descending=bool(largest), stable=True)
    return [each.narrow(axis, 0, int(count)) for each in ranked]


def _cumulative_sum(x: Tensor, along: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = int(along)
    sums = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    return sums - x if exclusive else sums


def _clip(x: Tensor, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if low is None else low, max if high is None else high
    return x if low is None and high is None else x.clamp(low, high)


def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The other attributes concern only 8-bit floats, which are refused."""
    if to not in _TYPES:
        raise Unsupported(f"to={onnx.TensorProto.DataType.Name(to)}")
    cast = x.to(_TYPES[to])
    return cast.float() if cast.dtype == torch.float16 else cast


def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    given = value, value_float, value_floats, value_int, value_ints
    return torch.as_tensor(next(each for each in given if each is not None))


def _dropout(
    x: Tensor, _ratio: Any = None, training: Any = None, *, ratio: float = 0.5, seed: int = 0
) -> Tensor:
    if training is not None and training:
        raise Unsupported("training_mode")
    return x


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or not spatial:
        raise Unsupported("training_mode" if training_mode else "spatial=0")
    return functional.batch_norm(x, mean, variance, scale, shift, eps=epsilon)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    shape = x.shape[axis:]
    shift = None if shift is None else shift.expand(shape)
    return functional.layer_norm(x, shape, scale.expand(shape), shift, epsilon)


def _along(axis: int, values: Tensor | None, x: Tensor) -> Any:
    """Return a scale or a zero point for each channel, shaped to broadcast."""
    if values is None or values.numel() == 1:
        return 0 if values is None else values.float().reshape(())
    return values.float().reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _quantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, saturate: int = 1
) -> Any:
    """It stays in float, where the suite can pass a gradient through the rounding."""
    kind = torch.iinfo(torch.uint8 if zero is None else zero.dtype)
    return ((x / _along(axis, scale, x)).round() + _along(axis, zero, x)).clamp(kind.min, kind.max)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Any:
    return (x.float() - _along(axis, zero, x)) * _along(axis, scale, x)


def _dynamic_quantize(x: Tensor) -> Any:
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = ((high - low) / 255).where(high > low, 1)
    return _quantize(x, scale, zero := (-low / scale).round().byte()), scale, zero


def _integer_product(x: Tensor, weight: Tensor, x_zero: Any = None, zero: Any = None) -> Any:
    return (x.float() - _along(-2, x_zero, x)) @ (weight.float() - _along(-1, zero, weight))


def _integer_convolution(
    x: Tensor, weight: Tensor, x_zero: Any = None, zero: Any = None, **attributes: Any
) -> Any:
    centred = x.float() - _along(1, x_zero, x), weight.float() - _along(0, zero, weight)
    return onnx_windows.convolution(*centred, **attributes)


def _plain(run: Callable[..., Any]) -> Callable[..., Any]:
    """Return `run` as an operator that knows no attribute, whatever keywords `run` has."""
    return lambda *inputs: run(*inputs)


_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Greater IsNaN Less Log "
    "MatMul Mul Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where"
)
_WITHOUT_ATTRIBUTES: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Not", "Xor")},
    **{n: getattr(functional, n.lower()) for n in ("Softplus", "Softsign", "HardSwish", "Mish")},
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Mean": torch.mean,
    "Sum": torch.sum,
    "Max": torch.amax,
    "Min": torch.amin,
    "L1": partial(torch.linalg.vector_norm, ord=1),
    "L2": torch.linalg.vector_norm,
    "LogSumExp": torch.logsumexp,
    "SumSquare": lambda x, dim, keepdim: x.square().sum(dim, keepdim),
}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _plain(run) for name, run in _WITHOUT_ATTRIBUTES.items()},
    **{f"Reduce{name}": partial(_reduce, run) for name, run in _REDUCTIONS.items()},
    "ArgMax": partial(_position, torch.argmax),
    "ArgMin": partial(_position, torch.argmin),
    "AveragePool": onnx_windows.average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": lambda x, like, *, saturate=1: x.to(like.dtype),
    "Celu": lambda x, *, alpha=1.0: functional.celu(x, alpha),
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": _constant,
    "ConstantOfShape": lambda shape, *, value=(0.0,): torch.as_tensor(value)[0].expand(
        shape.tolist()
    ),
    "Conv": onnx_windows.convolution,
    "ConvInteger": _integer_convolution,
    "ConvTranspose": onnx_windows.transposed_convolution,
    "CumSum": _cumulative_sum,
    "DepthToSpace": _depth_to_space,
    "DequantizeLinear": _dequantize,
    "Div": lambda x, y: torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc"),
    "Dropout": _dropout,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "Einsum": lambda *parts, equation: torch.einsum(equation, *parts),
    "Elu": lambda x, *, alpha=1.0: functional.elu(x, alpha),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, *, axis=1: x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:])),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gelu": lambda x, *, approximate="none": functional.gelu(x, approximate=approximate),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, scale, shift, *, epsilon=1e-5: functional.instance_norm(
        x, weight=scale, bias=shift, eps=epsilon
    ),
    "IsInf": lambda x, *, detect_negative=1, detect_positive=1: (
        x.isneginf() & bool(detect_negative) | x.isposinf() & bool(detect_positive)
    ),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "LogSoftmax": partial(_softmax, torch.log_softmax),
    "MatMulInteger": _integer_product,
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "MaxPool": onnx_windows.max_pool,
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Mod": lambda x, y, *, fmod=0: x.fmod(y) if fmod else x.remainder(y),
    "Pad": _pad,
    "Pow": lambda x, power: (x**power).to(x.dtype),
    "PRelu": lambda x, slope: x.relu() - slope * (-x).relu(),
    "QuantizeLinear": _quantize,
    "Range": lambda *ends: torch.arange(*(end.item() for end in ends), dtype=ends[0].dtype),
    "Reshape": _reshape,
    "Resize": onnx_windows.resize,
    "ScatterND": _scatter_nd,
    "Selu": lambda x, *, alpha=1.6732632, gamma=1.050701: gamma * functional.elu(x, alpha),
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.long),
    "Size": lambda x: torch.tensor(x.numel()),
    "Slice": _slice,
    "Softmax": partial(_softmax, torch.softmax),
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Sum": lambda *parts: reduce(torch.add, parts),
    "Tile": lambda x, counts: x.repeat(counts.tolist()),
    "TopK": _top_k,
    "Transpose": lambda x, *, perm=None: x.permute(perm or [*range(x.ndim)][::-1]),
    "Unsqueeze": _unsqueeze,
}
