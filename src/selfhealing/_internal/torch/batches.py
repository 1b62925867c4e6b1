"""Batches of any modality: joining them, and choosing their size."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

AnyBatch = tuple[Any, Tensor | None]
"""Inputs of any modality, which are a tensor or a list, and their labels."""


def joined(parts: Sequence[Any]) -> Any:
    """Several batches as one."""
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else [*chain(*parts)]


def batch_size_for(inputs: Tensor) -> int:
    """A batch size that keeps the device busy, and is smaller for large inputs."""
    most, values = (128, 2**21) if inputs.device.type == "cpu" else (512, 2**24)
    return max(4, min(most, values // inputs[0].numel()))
