"""Labelled data, and the protocols of data sets, models and trainers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.memory import release_freed_memory
from selfhealing.api.errors import InputError

IGNORED = -100
"""In a multi-label row: the class counts as neither present nor absent."""
_LARGE_BATCH_VALUES = 2**22


def class_labels(labels: Tensor) -> Tensor:
    """Labels as class numbers, from a vector, a column or one-hot rows.

    Other rows of 0 and 1 are a multi-label task's, and stay as they are.
    """
    binary = labels.ndim == 2 and bool(
        ((labels == 0) | (labels == 1) | (labels.long() == IGNORED)).all()
    )
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif binary and (labels.sum(1) == 1).all():
        labels = labels.int().argmax(1)
    elif labels.ndim != 1 and not binary:
        raise InputError(
            f"labels must be classes or rows of 0 and 1, not shape {tuple(labels.shape)}"
        )
    if labels.is_floating_point() and (labels % 1 != 0).any():
        raise InputError(f"labels must be whole numbers, not {labels[labels % 1 != 0][0]:g}")
    return labels.long()


class Rows(Protocol):
    """Inputs that are read on demand. A tensor is one."""

    def __getitem__(self, rows: Tensor, /) -> Any: ...


@runtime_checkable
class PictureRows(Rows, Protocol):
    """Pictures that are read from files."""

    @property
    def paths(self) -> Sequence[Path]: ...

    def with_geometry(self, geometry: Callable[[Any], Tensor]) -> "PictureRows":
        """The same files, resized and cropped by a model's own function when they are read."""


@dataclass(frozen=True)
class Listed:
    """Inputs that aren't tensors, such as texts. A batch of them is a list."""

    items: Sequence[Any]

    def __getitem__(self, rows: Tensor) -> list[Any]:
        return [self.items[row] for row in rows.tolist()]


@dataclass(frozen=True)
class Samples:
    """Inputs with class labels. Bytes are pixels, and come out divided by 255."""

    source: Rows
    labels: Tensor
    """The label of every row of `source`."""
    ids: Tensor
    """The rows of `source` that are in this set. They identify samples across runs."""

    @classmethod
    def of(cls, source: Rows, labels: Tensor) -> "Samples":
        return cls(source, labels.long(), torch.arange(len(labels)))

    def __len__(self) -> int:
        return len(self.ids)

    def part(self, rows: Tensor | slice) -> "Samples":
        """The samples at `rows`, still unread."""
        return replace(self, ids=self.ids[rows])

    def take(self, rows: Tensor | slice = slice(None)) -> tuple[Any, Tensor]:
        """The inputs and labels at `rows`."""
        ids = self.ids[rows]
        inputs = self.source[ids]
        on_demand = isinstance(inputs, Tensor) and not isinstance(self.source, Tensor)
        if on_demand and inputs.numel() >= _LARGE_BATCH_VALUES:
            release_freed_memory()
        pixels = isinstance(inputs, Tensor) and inputs.dtype == torch.uint8
        return inputs / 255 if pixels else inputs, self.labels[ids]

    def batches(self, size: int, shuffle: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass over the set. Shuffling draws on torch's global generator."""
        order = torch.randperm(len(self)) if shuffle else torch.arange(len(self))
        return map(self.take, order.split(size))

    def split(self, count: int, seed: int) -> tuple["Samples", "Samples"]:
        """A seeded random subset of `count` samples and the rest, both in their first order."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        chosen, rest = (self.ids[part.sort().values] for part in (order[:count], order[count:]))
        return replace(self, ids=chosen), replace(self, ids=rest)


@dataclass(frozen=True)
class Splits:
    """A classification task."""

    train: Samples
    test: Samples
    classes: tuple[str, ...]
    """The name of each label."""
    bounds: tuple[float, float] | None = (0.0, 1.0)
    """The range of valid input values, or None where there is none."""
    undivided: Samples | None = None
    """All samples, where the data came without parts. It is the test set if nothing is fitted."""
    held_out: Samples | None = None
    """Samples that the caller kept out of `train`, on which a trainer may check its progress."""
    shifted: Samples | None = None
    """Inputs from where the model will run. Their labels mean nothing."""

    def mapped(self, change: Callable[[Samples], Samples]) -> "Splits":
        """The task with `change` made to each of its parts."""
        whole = self.undivided and change(self.undivided)
        return replace(self, train=change(self.train), test=change(self.test), undivided=whole)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return tuple(self.test.take(slice(1))[0].shape[1:])


@runtime_checkable
class Dataset(Protocol):
    def load(self) -> Splits:
        """Read the data, downloading it if need be."""


@runtime_checkable
class MaybeUnlabelled(Protocol):
    """A data set whose files may come without labels, as a flat folder of pictures does."""

    def unlabelled(self) -> Samples | None:
        """Read the inputs if they have no labels, and give each the label 0. Otherwise None."""


@runtime_checkable
class Model(Protocol):
    @property
    def trained(self) -> bool:
        """Whether `build` gives a trained model, so that no trainer runs by default."""

    def build(self, data: Splits) -> nn.Module:
        """A module from raw inputs to class scores. Any normalisation is inside it."""


@runtime_checkable
class Trainer(Protocol):
    def train(self, model: Any, data: Any) -> Any:
        """Fit `model` in place. The caller seeds torch's global generator.

        For tensors these are a module and `Splits`, of which it learns from `train`. It may
        return a record of how training went, and `heal` keeps one that maps names to numbers.
        """
