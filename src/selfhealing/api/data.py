"""Labelled data, and the protocols of data sets, models and trainers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.memory import release_freed_memory
from selfhealing.api.labels import IGNORED as IGNORED
from selfhealing.api.labels import class_labels as class_labels
from selfhealing.api.ragged import Ragged
from selfhealing.api.task import PredictionTask
from selfhealing.api.tasks import task_of_labels

_LARGE_BATCH_VALUES = 2**22
"""After reading a batch of this many values, freed memory is handed back to the system."""


class Rows(Protocol):
    """Inputs that are read on demand. A tensor is one."""

    def __getitem__(self, rows: Tensor, /) -> Any: ...


@runtime_checkable
class PictureRows(Rows, Protocol):
    """Pictures that are read from files."""

    @property
    def paths(self) -> Sequence[Path]: ...

    def with_geometry(self, geometry: Callable[[Any], Tensor]) -> "PictureRows":
        """Return the same files, to be resized and cropped by a model's function when read."""


@dataclass(frozen=True)
class Listed:
    """Inputs that aren't tensors, such as texts. A batch of them is a list."""

    items: Sequence[Any]

    def __getitem__(self, rows: Tensor) -> list[Any]:
        return [self.items[row] for row in rows.tolist()]


@dataclass(frozen=True)
class Samples:
    """Inputs with their labels. Bytes are pixels, and come out divided by 255."""

    source: Rows
    labels: Tensor
    """The label of every row of `source`."""
    ids: Tensor
    """The rows of `source` that are in this set. They identify samples across runs."""
    named_task: PredictionTask | None = None
    """The task that the labels belong to, if their type and shape don't tell it."""

    @classmethod
    def of(cls, source: Rows, labels: Tensor) -> "Samples":
        return cls(source, labels.long(), torch.arange(len(labels)))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def task(self) -> PredictionTask:
        """What the labels mean, and so what a wrong answer is."""
        return self.named_task or task_of_labels(self.labels)

    @property
    def is_ragged(self) -> bool:
        """Whether the inputs differ in size."""
        return isinstance(self.source, Ragged)

    def part(self, rows: Tensor | slice) -> "Samples":
        """Return the samples at `rows`, still unread."""
        return replace(self, ids=self.ids[rows])

    def take(self, rows: Tensor | slice = slice(None)) -> tuple[Any, Tensor]:
        """Return the inputs and labels at `rows`."""
        ids = self.ids[rows]
        inputs = self.source[ids]
        on_demand = isinstance(inputs, Tensor) and not isinstance(self.source, Tensor)
        if on_demand and inputs.numel() >= _LARGE_BATCH_VALUES:
            release_freed_memory()
        pixels = isinstance(inputs, Tensor) and inputs.dtype == torch.uint8
        return inputs / 255 if pixels else inputs, self.labels[ids]

    def batches(self, size: int, shuffle: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """Make one pass over the set. Shuffling draws on torch's global generator.

        A batch ends where the samples change in size.
        """
        order = torch.randperm(len(self)) if shuffle else torch.arange(len(self))
        if not isinstance(self.source, Ragged):
            return map(self.take, order.split(size))
        runs = order.split(self.source.runs(self.ids[order]))
        return map(self.take, [rows for run in runs for rows in run.split(size)])

    def by_size(self, rows: Tensor) -> Tensor:
        """Return `rows` with samples of like sizes together, so that `take` changes them little."""
        if not isinstance(self.source, Ragged):
            return rows
        return rows[self.source.order_by_size(self.ids[rows])]

    def split(self, count: int, seed: int) -> tuple["Samples", "Samples"]:
        """Return a seeded random subset of `count` samples and the rest, in their first order."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        chosen, rest = (self.ids[part.sort().values] for part in (order[:count], order[count:]))
        return replace(self, ids=chosen), replace(self, ids=rest)


@dataclass(frozen=True)
class Splits:
    """A data set's training and test samples."""

    train: Samples
    test: Samples
    classes: tuple[str, ...]
    """The name of each label."""
    bounds: Any = (0.0, 1.0)
    """The range of valid input values, or None where there is none."""
    undivided: Samples | None = None
    """All samples, where the data came without parts. It is the test set if nothing is fitted."""
    held_out: Samples | None = None
    """Samples that the caller kept out of `train`, on which a trainer may check its progress."""
    teacher: nn.Module | None = None
    """When a controller is trained: the model without it, which is called as the trained one is."""

    def mapped(self, change: Callable[[Samples], Samples]) -> "Splits":
        """Return the data set with `change` made to each of its parts."""
        whole = self.undivided and change(self.undivided)
        return replace(self, train=change(self.train), test=change(self.test), undivided=whole)

    @property
    def task(self) -> PredictionTask:
        """What the labels mean. A trainer takes its loss from this."""
        return self.test.task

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
        """Return a module from raw inputs to class scores. Any normalisation is inside it."""


@runtime_checkable
class Trainer(Protocol):
    def train(self, model: Any, data: Any) -> Any:
        """Fit `model` in place. The caller seeds torch's global generator.

        For tensors these are a module and `Splits`, of which it learns from `train`. It may
        return a record of how training went, and `heal` keeps one that maps names to numbers.
        """


@runtime_checkable
class TaskTrainer(Protocol):
    """A trainer that says whether it takes its loss from `Splits.task`."""

    fits_any_task: ClassVar[bool]
    """If False, as for any other trainer, `heal` gives it only classifiers."""


@runtime_checkable
class ThreatTrainer(Protocol):
    """A trainer whose attack can be given any threats."""

    threats: tuple[Any, ...]
    """The threats that it attacks with, which `heal` sets. Each batch meets one of them."""


@runtime_checkable
class DisturbingTrainer(Protocol):
    """A trainer that teaches a model to keep its own answers under random disturbances."""

    def disturbed(self, inputs: Any, bounds: Any) -> Any:
        """Return a copy of `inputs` in which each sample has met one disturbance.

        Several inputs come as `Tensors`, with a mapping from the key of each that may change to
        its bounds.
        """


@runtime_checkable
class PredictableTrainer(Protocol):
    """A trainer that can say beforehand how much work it will do."""

    def passes(self, model: nn.Module, samples: Samples) -> float:
        """Estimate the work of training on `samples`, in forward passes of one sample."""
