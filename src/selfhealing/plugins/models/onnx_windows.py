"""The ONNX operators that slide a window over a grid: convolutions, pools and `Resize`."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Ints = Sequence[int]


class Unsupported(Exception):
    """An option of an operator that has no version here. The message names it."""


def last_axis_first(pads: Ints) -> list[int]:
    """Return ONNX's pads, which are all the starts and then all the ends, in torch's order."""
    rank = len(pads) // 2
    return [n for axis in reversed(range(rank)) for n in (pads[axis], pads[rank + axis])]


def _pads(x: Tensor, spans: Ints, strides: Ints, pads: Ints | None, auto_pad: str) -> list[int]:
    """`spans` are the windows' lengths, with the gaps of any dilation."""
    if not auto_pad.startswith("SAME"):
        return list(pads or [0] * 2 * len(spans))
    sizes = zip(x.shape[2:], spans, strides, strict=True)
    totals = [max(0, (ceil(size / step) - 1) * step + span - size) for size, span, step in sizes]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if auto_pad == "SAME_UPPER" else more + less


def _spans(kernel: Ints, dilations: Ints) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Any:
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = _pads(x, _spans(weight.shape[2:], dilations), strides, pads, auto_pad)
    if pads[:rank] != pads[rank:]:
        x, pads = functional.pad(x, last_axis_first(pads)), [0] * rank
    run = getattr(functional, f"conv{rank}d")
    return run(x, weight, bias, strides, pads[:rank], dilations, group)


def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Any:
    if auto_pad.startswith("SAME"):
        raise Unsupported(f"auto_pad={auto_pad}")
    run = getattr(functional, f"conv_transpose{x.ndim - 2}d")
    whole = run(x, weight, bias, strides or 1, 0, output_padding or 0, group, dilations or 1)
    return functional.pad(whole, [-size for size in last_axis_first(pads)]) if pads else whole


def _overhang(x: Tensor, spans: Ints, strides: Ints, pads: Ints) -> list[int]:
    """Return the further pads of `ceil_mode`, whose last window must start before the end pad."""
    rank, ends = len(spans), []
    for axis, (size, span, step) in enumerate(zip(x.shape[2:], spans, strides, strict=True)):
        padded = size + pads[axis] + pads[rank + axis]
        last = ceil((padded - span) / step) * step
        ends.append(last + span - padded if last < size + pads[axis] else 0)
    return [0] * rank + ends


def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> Any:
    """`storage_order` concerns only the second output, which isn't made."""
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = _pads(x, spans := _spans(kernel_shape, dilations), strides, pads, auto_pad)
    if ceil_mode:
        pads = np.add(pads, _overhang(x, spans, strides, pads)).tolist()
    if any(pads):
        lowest = -torch.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
        x = functional.pad(x, last_axis_first(pads), value=lowest)
    return getattr(functional, f"max_pool{rank}d")(x, kernel_shape, strides, 0, dilations)


def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Any:
    if any(gap != 1 for gap in dilations):
        raise Unsupported("dilations")
    rank = len(kernel_shape)
    strides, run = strides or [1] * rank, getattr(functional, f"avg_pool{rank}d")
    pads = _pads(x, kernel_shape, strides, pads, auto_pad)
    overhang = _overhang(x, kernel_shape, strides, pads) if ceil_mode else [0] * 2 * rank
    if not any([*pads, *overhang]):
        return run(x, kernel_shape, strides)

    def pooled(values: Tensor, fill: float) -> Any:
        values = functional.pad(values, last_axis_first(pads), value=fill)
        return run(functional.pad(values, last_axis_first(overhang)), kernel_shape, strides)

    return pooled(x, 0) / pooled(x.new_ones(1, 1, *x.shape[2:]), count_include_pad)


def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    opset: int,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    """One axis at a time. `roi` and `extrapolation_value` belong to a mode that is refused."""
    if opset < 11 or keep_aspect_ratio_policy != "stretch":
        raise Unsupported(f"opset {opset}" if opset < 11 else "keep_aspect_ratio_policy")
    by_scale = sizes is None or not sizes.numel()
    given = scales if by_scale else sizes
    assert given is not None
    for axis, number in zip(axes or range(x.ndim), given.tolist(), strict=True):
        old = x.shape[axis]
        scale = number if by_scale else number / old
        new = int(np.float32(old) * np.float32(scale)) if by_scale else number
        if scale == 1:
            continue
        places = _source_places(coordinate_transformation_mode, old, new, scale)
        if mode == "nearest":
            nearest = _ROUNDINGS[nearest_mode](places).clip(0, old - 1)
            x = x.index_select(axis, torch.from_numpy(nearest).to(x.device, torch.long))
            continue
        stretch = 1 / min(scale, 1) if antialias else 1
        taps, weights = _taps(places, stretch, cubic_coeff_a if mode == "cubic" else None)
        weights = weights * ((taps >= 0) & (taps < old)) if exclude_outside else weights
        x = _weighted(x, axis % x.ndim, taps.clip(0, old - 1), weights / weights.sum(0))
    return x


_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _source_places(mode: str, old: int, new: int, scale: float) -> Any:
    """Return where each of `new` values lies among the `old`."""
    places, exact = np.arange(new), old * scale
    centred = (places + 0.5) / scale - 0.5
    if mode == "half_pixel" or (mode == "pytorch_half_pixel" and new > 1):
        return centred
    if mode == "half_pixel_symmetric":
        return centred + old / 2 * (1 - new / exact)
    if mode == "asymmetric":
        return places / scale
    if mode == "align_corners" and new > 1:
        if abs(exact - new) > 1e-3:  # releases of ONNX differ on where the last corner then lies
            raise Unsupported("align_corners and a scale that gives no whole size")
        return places * (old - 1) / (new - 1)
    if mode in ("pytorch_half_pixel", "align_corners"):
        return np.zeros(new)
    raise Unsupported(f"coordinate_transformation_mode={mode}")


def _taps(places: Any, stretch: float, cubic: float | None) -> tuple[Any, Any]:
    """Return (taps, places): the neighbours of each place, and their weights in Keys' kernel."""
    reach = ceil((1 if cubic is None else 2) * stretch)
    taps = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
    gap = np.abs(taps - places) / stretch
    if cubic is None:
        return taps, (1 - gap).clip(min=0)
    near = ((cubic + 2) * gap - (cubic + 3)) * gap**2 + 1
    far = cubic * (((gap - 5) * gap + 8) * gap - 4)
    return taps, np.where(gap <= 1, near, far * (gap < 2))


def _weighted(x: Tensor, axis: int, taps: Any, weights: Any) -> Tensor:
    shape = [-1] + [1] * (x.ndim - 1 - axis)
    indices = torch.from_numpy(taps).long().to(x.device)
    factors = torch.from_numpy(weights).to(x.dtype).to(x.device)
    total = x.index_select(axis, indices[0]) * factors[0].view(shape)
    for index, factor in zip(indices[1:], factors[1:], strict=True):
        total = total.addcmul(x.index_select(axis, index), factor.view(shape))
    return total
