"""From a frame of raw cells to a `GroupedTable`: what every table data set shares."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pydantic import Field

from selfhealing.api.data import Splits
from selfhealing.api.encoding import MISSING, categories_of, find_column
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin
from selfhealing.api.table import GroupedTable, TableRows
from selfhealing.datasets.tables.fitting import fitted_encoding
from selfhealing.datasets.tables.numbers import with_numbers

MOST_NAMES = 100
MOST_VALUES = 2**30
EMPTY_GROUP = "(empty)"
Text = Annotated[str, Field(coerce_numbers_to_str=True)]


class Tabular(Plugin):
    """The options of every table. Column names match in any case."""

    label: Text
    """The column to predict."""
    group: Text
    """The column that says which group each row belongs to."""
    features: tuple[Text, ...] | None = None
    """The columns to predict from. The default is all but the label and the group."""
    ignore: tuple[Text, ...] = ()
    """Columns to leave out of the features, such as ids."""
    group_is_feature: bool = False
    """Whether the model sees the group column too."""
    categorical: tuple[Text, ...] = ()
    """Columns whose numbers are codes, not amounts."""
    missing: tuple[Text, ...] = MISSING
    """What a cell without a value may hold, besides nothing."""
    empty_groups: Literal["refuse", "drop", "keep"] = "refuse"
    """What to do with rows that have no group. `keep` makes them a group of their own."""
    empty_labels: Literal["refuse", "drop"] = "refuse"
    """What to do with rows that have no label."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where the numbers leave it open."""
    test_share: Number = Field(default=0.2, gt=0, lt=1)
    """The share of each group that is set aside for testing, when the data has no test part."""

    def frame(self) -> pd.DataFrame:
        """The raw cells, indexed by row number."""
        raise NotImplementedError

    def load(self) -> Splits:
        return self.table().splits()

    def table(self) -> GroupedTable:
        frame, missing = self.frame(), ("", *self.missing)
        label, group = (find_column(name, frame.columns) for name in (self.label, self.group))
        if label == group:
            raise InputError(f"the column {label!r} can't be both the label and the group")
        frame = _filled(frame, label, missing, self.empty_labels, 'empty_labels = "drop"')
        frame = _filled(frame, group, missing, self.empty_groups, 'empty_groups = "drop" or "keep"')
        labels, classes = _numbered(frame[label], missing, by_size=False)
        groups, names = _numbered(frame[group], missing, by_size=True)
        if len(classes) < 2:
            found = f"only {classes[0]!r}" if classes else "no rows"
            raise InputError(f"the label column {label!r} has {found}: it needs two classes")
        testing = self.testing(frame, groups)
        for number, name in enumerate(names):
            if len(set(testing[groups == number])) < 2:
                raise InputError(f"the group {name!r} has too few rows for training and testing")
        coded = {group, *(find_column(name, frame.columns) for name in self.categorical)}
        raw = with_numbers(frame[self._inputs(frame, label, group)], coded, missing, self.decimal)
        encoding = fitted_encoding(raw[~testing], missing)
        if len(raw) * len(encoding.features) > MOST_VALUES:
            raise InputError(f"its features would be over {MOST_VALUES:,} values, the limit")
        everyone = TableRows(
            encoding.encode(raw), *map(torch.tensor, (labels, groups, frame.index.to_numpy()))
        )
        train, test = (everyone.take(torch.tensor(rows)) for rows in (~testing, testing))
        return GroupedTable(train, test, classes, names, encoding)

    def testing(self, frame: pd.DataFrame, groups: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which rows are for testing: a fixed random share of each group."""
        order = torch.randperm(len(frame), generator=torch.Generator().manual_seed(0)).numpy()
        chosen = np.zeros(len(frame), dtype=bool)
        for number in np.unique(groups):
            rows = order[groups[order] == number]
            chosen[rows[: min(max(1, round(self.test_share * len(rows))), len(rows) - 1)]] = True
        return chosen

    def _inputs(self, frame: pd.DataFrame, label: str, group: str) -> list[str]:
        wanted = [find_column(name, frame.columns) for name in self.features or ()]
        if label in wanted:
            raise InputError(f"the label {label!r} can't be one of the features")
        ignored = {label, *(find_column(name, frame.columns) for name in self.ignore)}
        wanted = wanted or [name for name in frame.columns if name not in {group, *ignored}]
        wanted += [group] if self.group_is_feature else []
        return [
            find_column(name, frame.columns)
            for name in dict.fromkeys(wanted)
            if name not in ignored
        ]


def _filled(
    frame: pd.DataFrame, column: str, missing: Sequence[str], action: str, remedy: str
) -> pd.DataFrame:
    empty = (categories_of(frame[column], missing) == "").to_numpy()
    if empty.any() and action == "refuse":
        rows = ", ".join(map(str, frame.index[empty][:5]))
        where = f"{empty.sum():,} rows, first in rows {rows}" if empty.sum() > 1 else f"row {rows}"
        raise InputError(f"the column {column!r} is empty in {where}: fill it, or set {remedy}")
    return frame if action == "keep" else frame[~empty]


def _numbered(
    cells: "pd.Series[Any]", missing: Sequence[str], by_size: bool
) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """A number for each cell, and for each number its commonest spelling."""
    keys = categories_of(cells, missing)
    counts = keys.value_counts()
    if len(counts) > MOST_NAMES:
        raise InputError(
            f"the column {cells.name!r} has {len(counts):,} different values, and a label or a "
            f"group may have {MOST_NAMES}: put them into ranges"
        )
    order = sorted(counts.index, key=lambda key: (len(key) * key.isdecimal(), key))
    order = sorted(order, key=lambda key: -counts[key]) if by_size else order
    names = [
        key
        if key.isdecimal()
        else str(cells[keys == key].astype(str).mode().iloc[0]).strip()
        if key
        else EMPTY_GROUP
        for key in order
    ]
    return pd.Index(order).get_indexer(pd.Index(keys)).astype(np.int64), tuple(names)
