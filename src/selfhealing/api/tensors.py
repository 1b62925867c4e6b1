"""A batch that is more than one tensor: a model's several inputs, or its outputs' labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Key = int | str
"""A position or a name."""


@dataclass(frozen=True)
class Tensors:
    """Tensors that each have a row for each sample. It is indexed and moved as one tensor is."""

    parts: Mapping[Key, Tensor]
    """All by position, or all by name."""

    def __len__(self) -> int:
        return len(next(iter(self.parts.values())))

    def __getitem__(self, rows: Tensor | slice) -> "Tensors":
        return self.mapped(lambda part: part[rows])

    def __setitem__(self, rows: Tensor | slice, values: "Tensors") -> None:
        for key, part in self.parts.items():
            part[rows] = values.parts[key]

    @property
    def device(self) -> torch.device:
        return next(iter(self.parts.values())).device

    @property
    def dtype(self) -> torch.dtype:
        """The type of the first floating-point part."""
        types = (part.dtype for part in self.parts.values() if part.is_floating_point())
        return next(types, torch.float32)

    @property
    def by_name(self) -> bool:
        return isinstance(next(iter(self.parts)), str)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Tensors":
        return Tensors({key: change(part) for key, part in self.parts.items()})

    def to(self, *place: torch.device | torch.dtype | str | None, copy: bool = False) -> "Tensors":
        """Move to a device, a type or both. Whole numbers and truth values keep their type."""
        dtype = next((target for target in place if isinstance(target, torch.dtype)), None)
        device = next((target for target in place if isinstance(target, torch.device | str)), None)
        return self.mapped(
            lambda part: part.to(device, dtype if part.is_floating_point() else None, copy=copy)
        )

    def cpu(self) -> "Tensors":
        return self.to("cpu")

    def clone(self) -> "Tensors":
        return self.mapped(Tensor.clone)

    def split(self, size: int) -> tuple["Tensors", ...]:
        return tuple(self[start : start + size] for start in range(0, len(self), size))


AnyTensors = Tensor | Tensors
Batch = TypeVar("Batch", bound=AnyTensors)


def parts_of(batch: AnyTensors) -> Mapping[Key, Tensor]:
    """Return the tensors of `batch`. A single one has the position 0."""
    return batch.parts if isinstance(batch, Tensors) else {0: batch}


def with_parts(like: Batch, parts: Mapping[Key, Tensor]) -> Batch:
    """Return a batch of the same kind as `like`, in which `parts` replace its own."""
    if isinstance(like, Tensors):
        return cast(Batch, Tensors({**like.parts, **parts}))
    return cast(Batch, parts.get(0, like))


def concatenated(batches: Sequence[Batch]) -> Batch:
    """Join batches whose samples have the same shapes."""
    keys = parts_of(batches[0])
    columns = {key: torch.cat([parts_of(batch)[key] for batch in batches]) for key in keys}
    return with_parts(batches[0], columns)


def shapes_of(batch: AnyTensors) -> tuple[tuple[int, ...], ...]:
    """Return the shape of one sample of each part."""
    return tuple(tuple(part.shape[1:]) for part in parts_of(batch).values())


def values_per_sample(batch: AnyTensors) -> int:
    return sum(part.shape[1:].numel() for part in parts_of(batch).values())


def bytes_per_sample(batch: AnyTensors) -> int:
    return sum(part.shape[1:].numel() * part.itemsize for part in parts_of(batch).values())


def as_arguments(batch: Any) -> tuple[list[Any], dict[str, Any]]:
    """Return what a model is called with for `batch`."""
    if not isinstance(batch, Tensors):
        return [batch], {}
    if batch.by_name:
        return [], {str(name): part for name, part in batch.parts.items()}
    return list(batch.parts.values()), {}


def as_given(batch: AnyTensors) -> Any:
    """Return `batch` as a user's function takes it: one tensor, or a tuple or a dict of them."""
    if not isinstance(batch, Tensors):
        return batch
    return dict(batch.parts) if batch.by_name else tuple(batch.parts.values())


def called(model: Callable[..., Any], batch: Any) -> Any:
    """Return the output of `model` on `batch`."""
    args, kwargs = as_arguments(batch)
    return model(*args, **kwargs)


def resampled(values: Tensor, size: Sequence[int]) -> Tensor:
    """Give the last axes of `values` this size, by taking the value nearest to each new centre."""
    for axis, length in enumerate(size, values.ndim - len(size)):
        if values.shape[axis] != length:
            centres = (torch.arange(length, device=values.device) + 0.5) / length
            values = values.index_select(axis, (centres * values.shape[axis]).long())
    return values
