"""Users' data, in any of its accepted forms, as checked batches for a model."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError, brief
from selfhealing.api.scores import placement

Batch = tuple[Tensor, Tensor | None]
_FORMS = "a pair (inputs, labels) of tensors or arrays, a Dataset or a DataLoader"


def batches(data: Any, model: nn.Module, size: int = 128, gaps: bool = False) -> Iterator[Batch]:
    """Yield one pass over `data` as (inputs, labels), on the model's device.

    Inputs have the model's float type, but at least 32 bits, which small perturbations need.
    NaN and infinity are refused, unless `gaps` allows them.
    """
    device, dtype = placement(model)
    seen = 0
    for raw in _raw_batches(data, size):
        inputs, labels = _pair(raw)
        if not len(inputs):
            continue
        if not inputs.is_floating_point() or dtype is not None:
            inputs = inputs.to(torch.promote_types(dtype or torch.float32, torch.float32))
        if not gaps:
            finite = inputs.isfinite().reshape(len(inputs), -1).all(1)
            if not finite.all():
                raise InputError(f"input {seen + int(finite.int().argmin())} holds NaN or infinity")
        seen += len(inputs)
        yield inputs.to(device), None if labels is None else labels.to(device)
    if not seen:
        raise InputError("the data is empty")


def _raw_batches(data: Any, size: int) -> Iterator[Any]:
    """Return an iterator over the batches of `data`, as the user's own types."""
    if isinstance(data, Samples):
        return data.batches(size)
    if isinstance(data, DataLoader):
        return iter(data)
    if isinstance(data, Dataset):
        return iter(DataLoader(data, batch_size=size))
    parts = list(data) if isinstance(data, tuple | list) else [data]
    if len(parts) not in (1, 2) or not hasattr(parts[0], "shape") or not parts[0].shape:
        raise InputError(f"data must be {_FORMS}, not {type(data).__name__}")
    parts = [part if isinstance(part, Tensor) else np.asarray(part) for part in parts]
    if parts[-1].shape[:1] != parts[0].shape[:1]:
        count = len(parts[-1]) if parts[-1].shape else "no"
        raise InputError(f"there are {len(parts[0])} inputs but {count} labels")
    starts = range(0, len(parts[0]), size)
    return ([part[start : start + size] for part in parts] for start in starts)


def _pair(batch: Any) -> Batch:
    """Return a batch's inputs, and its labels if it has any, as tensors."""
    if isinstance(batch, Mapping):
        label_keys = [
            key for key in batch if str(key).lower() in ("y", "label", "labels", "target")
        ]
        if len(batch) - len(label_keys) != 1 or len(label_keys) > 1:
            raise InputError(f"a batch must hold one input and its label, not {list(batch)}")
        inputs_first = [key for key in batch if key not in label_keys] + label_keys
        batch = [batch[key] for key in inputs_first]
    parts = batch if isinstance(batch, tuple | list) else [batch]
    inputs, *rest = (_tensor(part) for part in parts[:2])
    return inputs, rest[0] if rest else None


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().clone() if values.is_inference() else values.detach()
    try:
        return torch.from_numpy(np.array(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"inputs and labels must be numbers: {brief(error)}") from None
