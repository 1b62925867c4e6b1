"""Where each floating type is used. Apple's MPS has no float64, so that stays on the CPU."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def exact(values: Tensor) -> Tensor:
    """Return `values` as float64 on the CPU, for long sums and decompositions."""
    return values.cpu().double()


def rounded(values: Tensor, like: Tensor) -> Tensor:
    """Undo `exact`. The type changes first, so that no float64 reaches the device."""
    return values.to(like.dtype).to(like.device)


def lower_median(values: Tensor, dim: int) -> Tensor:
    """Return `values.median(dim).values`, which CUDA refuses under deterministic algorithms."""
    return values.sort(dim).values.select(dim, (values.shape[dim] - 1) // 2)


def running_sum(values: Tensor, dim: int) -> Tensor:
    """Return `values.cumsum(dim)`, which CUDA may refuse under deterministic algorithms."""
    on_cpu = torch.are_deterministic_algorithms_enabled()
    return values.cpu().cumsum(dim).to(values) if on_cpu else values.cumsum(dim)


def at_least_single(dtype: torch.dtype) -> torch.dtype:
    """Return the type for trained weights and for small perturbations: 16 bits lose both."""
    return torch.promote_types(dtype, torch.float32)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Suspend the caller's autocast. Without one it adds nothing, so that graphs stay plain."""
    # Older releases of torch.compile can't trace `is_autocast_available`.
    may_autocast = torch.compiler.is_compiling() or torch.amp.autocast_mode.is_autocast_available(
        device.type
    )
    if may_autocast and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
