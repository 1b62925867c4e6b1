"""The tensors that a quantised model really holds, and the bytes that its weights need."""

from collections.abc import Iterator
from math import ceil, log2
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

_GROUPS = (256, 128, 64, 32, 16)
"""The usual numbers of weights that share a scale, where a whole row doesn't."""
_MOST_LEVELS, _BYTES_OF_A_GROUP, _ROWS_READ = 256, 2, 64


def is_packed(tensor: Tensor) -> bool:
    """Return whether it is a quantiser's own type of tensor, which holds plain ones."""
    return is_traceable_wrapper_subclass(tensor)


def inner_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the plain tensors in one of a quantiser's, such as its whole numbers and its scales."""
    if not is_traceable_wrapper_subclass(tensor):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        yield from inner_tensors(getattr(tensor, name))


def packed_bytes(model: nn.Module) -> int:
    """Return the bytes of the model's weights and buffers, each in its smallest usual form.

    A float tensor whose values lie on a grid counts by the bits of that grid, and one with many
    zeros by its other values and a bit for each place. So simulated compression counts as real.
    """
    state: dict[str, Any] = model.state_dict(keep_vars=True)
    for name in [name for name in state if name.endswith("_mask")]:  # torch.nn.utils.prune's
        if (unpruned := name.removesuffix("_mask") + "_orig") in state:
            state[unpruned] = state[unpruned].detach() * state.pop(name)
    shared_once = {id(leaf): leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)}
    parts = (part for tensor in shared_once.values() for part in inner_tensors(tensor))
    return sum(_least_bytes(part.detach()) for part in parts)


def _least_bytes(tensor: Tensor) -> int:
    count, size = tensor.numel(), tensor.element_size()
    if tensor.is_quantized or tensor.ndim < 2 or not count:
        return count * size
    rows = tensor.to_dense().flatten(1)
    some = rows[:: ceil(len(rows) / _ROWS_READ)].cpu().double()
    if any(some.to(half).double().equal(some) for half in (torch.float16, torch.bfloat16)):
        size = min(size, 2)
    forms = [count * size, ceil(count * (size * float(some.ne(0).double().mean()) + 1 / 8))]
    for group in (rows.shape[1], *_GROUPS):
        if rows.shape[1] % group == 0 and (levels := _levels(some.view(-1, group))) <= _MOST_LEVELS:
            forms.append(ceil(count * (ceil(log2(levels)) / 8 + _BYTES_OF_A_GROUP / group)))
    return min(forms)


def _levels(groups: Tensor) -> float:
    """Return the most steps that a group spans, if its smallest difference is one step."""
    gaps = groups.sort().values.diff()
    if not gaps.numel():
        return torch.inf
    step = gaps.where(gaps > 0, torch.inf).amin(1)
    return max(2.0, float((gaps.sum(1) / step).nan_to_num(torch.inf).max().round()) + 1)
