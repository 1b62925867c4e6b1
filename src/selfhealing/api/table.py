"""Tables of people: features, a label and a group for each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from selfhealing._internal.tables.encoding import Encoding
from selfhealing.api.data import Samples, Splits


@dataclass(frozen=True)
class TableRows:
    """Rows of a table, ready for a model."""

    features: Tensor
    """(people, features), finite and float32."""
    labels: Tensor
    groups: Tensor
    ids: Tensor
    """Each person's row number in the source."""

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Tensor) -> "TableRows":
        """The people at `rows`: positions, or a mask."""
        return TableRows(self.features[rows], self.labels[rows], self.groups[rows], self.ids[rows])


@dataclass(frozen=True)
class GroupedTable:
    """A classification task with groups. Every group has rows in both parts."""

    train: TableRows
    test: TableRows
    classes: tuple[str, ...]
    """The name of each label."""
    groups: tuple[str, ...]
    """The name of each group, the largest first."""
    encoding: Encoding
    """From raw columns to features. It was fitted on the training rows alone."""
    label: str | None = None
    """The name of the labels' column."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The name of each feature: `age`, or `sex=female` for a category."""
        return self.encoding.features

    def splits(self) -> Splits:
        """The same task without its groups."""
        train, test = (Samples.of(part.features, part.labels) for part in (self.train, self.test))
        return Splits(train, test, self.classes, bounds=None)


@runtime_checkable
class TableSource(Protocol):
    """A data set plugin that knows each sample's group."""

    def table(self) -> GroupedTable:
        """Read the data, downloading it if need be."""


@runtime_checkable
class RawTableSource(TableSource, Protocol):
    """A table that a trained model can have in its own form, and not in one that is fitted here."""

    @property
    def encode(self) -> bool | None:
        """Whether the user asked for an encoding, or for none. None leaves it to the model."""

    def table_for_trained(self, encoding: Encoding | None, whole: bool) -> GroupedTable:
        """Read the data with the `encoding` of the model's training, or else as its numbers stand.

        With `whole`, data that has no test part of its own is all for testing.
        """


@runtime_checkable
class ColumnThreat(Protocol):
    """A threat whose limits go by the names of a table's columns."""

    def for_table(self, encoding: Encoding, bounds: Mapping[str, Any]) -> "ColumnThreat":
        """Return this threat for a table with these columns, and with `bounds` beside its own."""

    def changes(self, before: Tensor, after: Tensor) -> dict[str, list[Any]]:
        """Say how each column that it names changed in each row: by an amount, or to a category."""
