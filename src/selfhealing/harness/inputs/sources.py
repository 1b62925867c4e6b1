"""What a data set's files hold when they aren't labelled with classes."""

from os import PathLike, fspath
from pathlib import Path
from typing import Any, Protocol, cast, runtime_checkable

from torch import Tensor
from torch.utils.data import Dataset as TorchDataset

from selfhealing._internal.registry.lookup import build
from selfhealing._internal.tables.encoding import Encoding
from selfhealing.api.data import Dataset, Listed, MaybeUnlabelled, Samples, Splits
from selfhealing.harness.inputs.shorthands import data_table

Source = str | PathLike[str] | Dataset
"""A data set's name, its path, or its plugin."""


@runtime_checkable
class MaybeMeasured(Protocol):
    """A data set whose labels may be amounts or masks."""

    def measured(self) -> Splits | None:
        """Read the data with its labels as they stand, unless those are classes."""


@runtime_checkable
class WithMoreRows(Protocol):
    """A table that can read another file with the same columns."""

    def inputs_in(self, path: Path, encoding: Encoding) -> Tensor:
        """Return that file's rows as the model takes them. It needs no labels."""


def dataset_of(source: Source) -> Dataset:
    spec = data_table(fspath(source)) if isinstance(source, str | PathLike) else source
    return cast(Dataset, build("dataset", spec, Dataset))


def unlabelled(dataset: object) -> Samples | None:
    """Return all the samples of a data set, if it has no labels."""
    return dataset.unlabelled() if isinstance(dataset, MaybeUnlabelled) else None


def measured(dataset: object) -> Splits | None:
    """Return a data set's parts, if its labels are amounts or masks."""
    return dataset.measured() if isinstance(dataset, MaybeMeasured) else None


def without_labels(samples: Samples) -> Any:
    """Return the inputs of `samples` in a form that `heal` takes."""
    if isinstance(samples.source, Listed):
        return [text if len(text) > 1 else text[0] for text in samples.take()[0]]
    return _WithoutLabels(samples)


class _WithoutLabels(TorchDataset[Tensor]):
    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int) -> Tensor:
        return cast(Tensor, self.samples.take(slice(row, row + 1))[0][0])
