"""The operators that a .pt2 file may call.

Many of ATen's operators are torch's own internals, and trust their arguments: `_reshape_alias` with
too large a stride reads outside its tensor. So a file may call only those listed here. They check
their arguments themselves, or are replaced by or put behind something that does.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing.api.errors import InputError

_POINTWISE = """
abs absolute acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not
bitwise_or bitwise_xor ceil celu clamp clamp_max clamp_min clip copy copysign cos cosh deg2rad div
divide elu eq erf erfc erfinv exp exp2 expm1 fill floor floor_divide fmax fmin fmod frac ge gelu
greater gt hardshrink hardsigmoid hardswish hardtanh heaviside hypot isclose isfinite isinf isnan
isneginf isposinf le leaky_relu lerp less lgamma log log10 log1p log2 log_sigmoid logaddexp
logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum mish mul
multiply nan_to_num ne neg negative pow prelu rad2deg reciprocal relu relu6 remainder round rsqrt
rrelu rsub selu sgn sigmoid sign silu sin sinc sinh softplus softshrink special_erf special_expit
special_ndtr sqrt square sub subtract tan tanh threshold true_divide trunc where xlogy zero
__and__ __iand__ __ior__ __or__ __xor__ angle complex conj imag polar real resolve_conj resolve_neg
"""
_SHAPES = """
alias atleast_1d atleast_2d broadcast_tensors broadcast_to cat channel_shuffle chunk
clone col2im concat concatenate constant_pad_nd contiguous detach diag diag_embed diagonal expand
expand_as flatten flip hstack im2col lift_fresh_copy meshgrid moveaxis movedim mT narrow numpy_T pad
permute pixel_shuffle pixel_unshuffle repeat reshape reshape_as roll rot90 select
select_scatter slice slice_scatter split split_with_sizes squeeze stack swapaxes swapdims t
tensor_split tile to transpose tril triu type_as unbind unflatten unfold unsqueeze view view_as
view_as_complex view_as_real vstack _to_copy reflection_pad1d reflection_pad2d reflection_pad3d
replication_pad1d replication_pad2d replication_pad3d sym_numel sym_size sym_stride
"""
_INDEXING = """
bucketize embedding gather index index_add index_copy index_fill index_put index_select
masked_scatter masked_select nonzero one_hot scatter scatter_add scatter_reduce searchsorted
take_along_dim
"""
_REDUCING = """
all amax amin aminmax any argmax argmin argsort count_nonzero cummax cummin cumprod cumsum diff
kthvalue linalg_norm linalg_vector_norm log_softmax logcumsumexp logsumexp max mean median min
nanmean nansum norm prod quantile softmax sort std std_mean sum topk var var_mean _log_softmax
_softmax item _local_scalar_dense
"""
_MAKING = """
arange empty empty_like eye full full_like linspace new_empty new_full new_ones new_zeros ones
ones_like rand rand_like randn randn_like scalar_tensor zeros zeros_like hamming_window hann_window
promote_types _assert_async _assert_scalar sym_constrain_range_for_size
"""
_LAYERS = """
addmm baddbmm bilinear bmm cdist cosine_similarity dot einsum linear matmul mm mv outer
vdot max_unpool2d
pairwise_distance tensordot conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
convolution adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d
max_pool3d max_pool2d_with_indices max_pool3d_with_indices batch_norm group_norm instance_norm
layer_norm native_layer_norm rms_norm alpha_dropout dropout feature_alpha_dropout feature_dropout
glu scaled_dot_product_attention affine_grid_generator grid_sampler upsample_bicubic2d
upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact2d
fft_fft fft_fft2 fft_fftn fft_fftshift fft_ifft fft_ifft2 fft_ifftn fft_ifftshift fft_irfft
fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn stft
"""
LISTED = frozenset((_POINTWISE + _SHAPES + _INDEXING + _REDUCING + _MAKING + _LAYERS).split())
"""Each may also be called in place, with an underscore after its name."""


def strided(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: Any = None) -> Tensor:
    """`as_strided`, with its bounds checked in Python's integers, which can't overflow."""
    first = x.storage_offset() if offset is None else offset
    last = first + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    room = x.untyped_storage().nbytes() // x.element_size()
    if min(first, 0, *size, *stride) < 0 or (all(size) and last >= room):
        raise InputError("the file has a view that reaches outside its tensor")
    return x.as_strided(size, stride, first)


def _batch_norm(x: Tensor, *given: Any) -> tuple[Tensor]:
    weight, bias, mean, variance, momentum, eps = given
    return (functional.batch_norm(x, mean, variance, weight, bias, False, momentum, eps),)


def _group_norm(x: Tensor, weight: Any, bias: Any, *given: Any) -> tuple[Tensor]:
    *_sizes, groups, eps = given
    return (functional.group_norm(x, groups, weight, bias, eps),)


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def _recurrent(run: Callable[..., Any], gates: int) -> Callable[..., Any]:
    """Return `run` behind the checks of sizes that `nn.RNNBase` makes, and its kernels don't."""

    def layer(x: Tensor, state: Any, weights: Sequence[Tensor], *options: Any) -> Any:
        biased, layers, _dropout, _training, both_ways, batch_first = options
        states, ways = state if gates == 4 else [state], 1 + bool(both_ways)
        out, hidden = states[0].shape[-1], states[-1].shape[-1]  # they differ under a projection
        shapes: list[tuple[int, ...]] = []
        for depth in range(min(layers, len(weights))):
            own = [(gates * hidden, ways * out if depth else x.shape[-1]), (gates * hidden, out)]
            own += [(gates * hidden,)] * 2 * bool(biased) + [(out, hidden)] * (out != hidden)
            shapes += own * ways
        batch = x.shape[0 if batch_first else 1]
        shapes += [(layers * ways, batch, size) for size in (out, hidden)[: 1 + (gates == 4)]]
        tensors = *weights, *states
        fits = [each.shape for each in tensors] == shapes and x.ndim == 3 and x.numel() and weights
        if not (fits and all(each.dtype == x.dtype and each.numel() for each in tensors)):
            raise InputError("the file has a recurrent layer whose sizes or types don't fit")
        return run(x, state, weights, *options)

    return layer


def _cell(layer: Callable[..., Any]) -> Callable[..., Any]:
    """Return one step of a recurrent `layer`, which takes its arguments as a cell does."""

    def step(x: Tensor, state: Any, *given: Tensor | None) -> Any:
        states = state[None] if isinstance(state, Tensor) else [each[None] for each in state]
        weights = [each for each in given if each is not None]
        _, *new = layer(x[None], states, weights, len(weights) > 2, 1, 0.0, False, False, False)
        return tuple(each[0] for each in new)

    return step


def _fourier(run: Callable[..., Any], x: Tensor, axes: Any, scaling: int, size: Any = None) -> Any:
    """`scaling` divides by 1, the root of the size or the size, whichever way `run` goes."""
    norms = ("backward", "ortho", "forward")
    inverse = run in (torch.fft.ifftn, torch.fft.irfftn)
    return run(x, size, axes, norms[2 - scaling if inverse else scaling])


_RECURRENT = {
    "gru": _recurrent(torch.gru, 3),
    "lstm": _recurrent(torch.lstm, 4),
    "rnn_relu": _recurrent(torch.rnn_relu, 1),
    "rnn_tanh": _recurrent(torch.rnn_tanh, 1),
}
_ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_ getitem"
_CHECKED_FORMS: dict[str, Callable[..., Any]] = {
    "_assert_tensor_metadata.default": lambda *_, **__: None,  # it names a device
    "_adaptive_avg_pool2d.default": functional.adaptive_avg_pool2d,
    "_adaptive_avg_pool3d.default": functional.adaptive_avg_pool3d,
    "_cdist_forward.default": lambda first, second, p, _mode: torch.cdist(first, second, p),
    "_fft_c2c.default": lambda x, axes, scaling, forward: _fourier(
        torch.fft.fftn if forward else torch.fft.ifftn, x, axes, scaling
    ),
    "_fft_c2r.default": lambda x, axes, scaling, last: _fourier(
        torch.fft.irfftn, x, axes, scaling, [*(x.shape[axis] for axis in axes[:-1]), last]
    ),
    "_fft_r2c.default": lambda x, axes, scaling, one_sided: _fourier(
        torch.fft.rfftn if one_sided else torch.fft.fftn, x, axes, scaling
    ),
    "_native_batch_norm_legit.no_stats": lambda x, weight, bias, _training, momentum, eps: (
        functional.batch_norm(x, None, None, weight, bias, True, momentum, eps),
    ),
    "_native_batch_norm_legit_no_training.default": _batch_norm,
    "_unsafe_index.Tensor": torch.ops.aten.index.Tensor,
    "_unsafe_view.default": torch.reshape,
    "_weight_norm.default": _weight_norm,
    "as_strided.default": strided,
    "grid_sampler_2d.default": torch.grid_sampler,
    "native_group_norm.default": _group_norm,
    # With a tensor of counts, it writes past its result if their sum overflows.
    "repeat_interleave.self_int": torch.ops.aten.repeat_interleave.self_int,
    **{f"{name}.input": layer for name, layer in _RECURRENT.items()},
    **{f"{name}_cell.default": _cell(layer) for name, layer in _RECURRENT.items()},
}
_PLAIN: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt")},
    **{f"torch.sym_{n}": getattr(torch, f"sym_{n}") for n in ("int", "float", "min", "max", "not")},
    **{f"torch.ops.aten.{name}": run for name, run in _CHECKED_FORMS.items()},
    "torch.ops.higher_order.cond": lambda test, yes, no, given: (yes if test else no)(*given),
    "torch.ops.higher_order.wrap_with_set_grad_enabled": lambda _, graph, *given: graph(*given),
}


@cache
def operator_of(target: str) -> Any:
    """Return the function that a node's `target` names. Any that isn't listed is refused."""
    if target in _PLAIN:
        return _PLAIN[target]
    name, _, overload = target.removeprefix("torch.ops.aten.").partition(".")
    listed = target.startswith("torch.ops.aten.") and {name, name.removesuffix("_")} & LISTED
    packet = getattr(torch.ops.aten, name, None) if listed else None
    if overload in getattr(packet, "overloads", list)():
        run = getattr(packet, overload)
        # The same names have overloads on TorchScript's lists and strings, and ones with `out`.
        on_tensors = torch._C._dispatch_has_kernel(run.name())
        if on_tensors and not any(argument.is_out for argument in run._schema.arguments):
            return run
    raise InputError(
        f"it calls {target[:80]!r}, and only torch's operators that are known to check their "
        "arguments are run: if you trust the file, give torch.export.load(path).module()"
    )
