"""From a frame of raw cells to a `GroupedTable`: what every table data set shares."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pydantic import Field

from selfhealing._internal.tables.copies import originals
from selfhealing._internal.tables.encoders import fitted_encoding
from selfhealing._internal.tables.encoding import (
    JOINER,
    MISSING,
    Categorical,
    Encoding,
    Numeric,
    find_column,
    folded,
)
from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin
from selfhealing.api.table import GroupedTable, TableRows
from selfhealing.datasets.tables.names import filled, numbered_names, spelt_alike
from selfhealing.datasets.tables.numbers import with_numbers

MOST_VALUES = 2**30
_TRUTHS = {"false": 0.0, "true": 1.0}
Text = Annotated[str, Field(coerce_numbers_to_str=True)]
GroupColumns = Text | tuple[Text, ...]


class Tabular(Plugin):
    """The options of every table. Column names match in any case."""

    has_test_part: ClassVar[bool] = False
    """Whether its publisher set some rows aside for testing."""
    label: Text
    """The column to predict."""
    group: GroupColumns
    """The column that says which group each row belongs to, several to combine, or `[]`."""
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
    encode: bool | None = None
    """Whether to standardise numbers and make names one-hot. By default that is done unless the
    experiment has a trained model of your own, which gets the numbers as they are."""

    @property
    def named_columns(self) -> tuple[str, ...]:
        """The label's column, and then the groups'."""
        return self.label, *([self.group] if isinstance(self.group, str) else self.group)

    def frame(self) -> pd.DataFrame:
        """The raw cells, indexed by row number."""
        raise NotImplementedError

    def load(self) -> Splits:
        return self.table().splits()

    def table(self) -> GroupedTable:
        return self._table(None, self.encode is False, whole=False)

    def table_for_trained(self, encoding: Encoding | None, whole: bool) -> GroupedTable:
        as_given = not self.encode if self.encode is not None else encoding is None
        whole = whole and "test_share" not in self.model_fields_set and not self.has_test_part
        return self._table(encoding, as_given, whole)

    def _table(self, encoding: Encoding | None, as_given: bool, whole: bool) -> GroupedTable:
        frame, missing = self.frame(), ("", *self.missing)
        label, *group = (find_column(name, frame.columns) for name in self.named_columns)
        if label in group:
            raise InputError(f"the column {label!r} can't be both the label and the group")
        frame = filled(frame, label, missing, self.empty_labels, 'empty_labels = "drop"')
        for name in group:
            frame = filled(
                frame, name, missing, self.empty_groups, 'empty_groups = "drop" or "keep"'
            )
        labels, classes = numbered_names(frame[label], missing, by_size=False)
        groups, names = numbered_names(_combined(frame[group], missing), missing, by_size=True)
        if len(classes) < 2:
            found = f"only {classes[0]!r}" if classes else "no rows"
            raise InputError(f"the label column {label!r} has {found}: it needs two classes")
        inputs = self._inputs(frame, label, group)
        testing = self.testing(frame[list(dict.fromkeys([*inputs, label, *group]))], groups)
        for number, name in enumerate(() if whole else names):
            if len(set(testing[groups == number])) < 2:
                raise InputError(f"the group {name!r} has too few rows for training and testing")
        coded = {*group, *(find_column(name, frame.columns) for name in self.categorical)}
        if as_given:
            coded -= set(group)
        elif encoding is not None:
            coded |= {each.name for each in encoding.columns if isinstance(each, Categorical)}
        raw = with_numbers(frame[inputs], coded, missing, self.decimal)
        if as_given:
            encoding = Encoding(columns=tuple(Numeric(name=str(name)) for name in inputs))
        encoding = encoding or fitted_encoding(raw[~testing], missing)
        if len(raw) * len(encoding.features) > MOST_VALUES:
            raise InputError(f"its features would be over {MOST_VALUES:,} values, the limit")
        features = plain_numbers(raw) if as_given else encoding.encode(raw)
        everyone = TableRows(features, *map(torch.tensor, (labels, groups, frame.index.to_numpy())))
        parts = ~testing, testing | whole
        train, test = (everyone.take(torch.tensor(rows)) for rows in parts)
        return GroupedTable(train, test, classes, names, encoding, self.label)

    def testing(self, frame: pd.DataFrame, groups: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which rows are for testing: a fixed random share of each group, with their copies."""
        order = torch.randperm(len(frame), generator=torch.Generator().manual_seed(0)).numpy()
        chosen = np.zeros(len(frame), dtype=bool)
        for number in np.unique(groups):
            rows = order[groups[order] == number]
            chosen[rows[: min(max(1, round(self.test_share * len(rows))), len(rows) - 1)]] = True
        return chosen[originals(frame)]

    def _inputs(self, frame: pd.DataFrame, label: str, group: list[str]) -> list[str]:
        wanted = [find_column(name, frame.columns) for name in self.features or ()]
        if label in wanted:
            raise InputError(f"the label {label!r} can't be one of the features")
        ignored = {label, *(find_column(name, frame.columns) for name in self.ignore)}
        wanted = wanted or [name for name in frame.columns if name not in {*group, *ignored}]
        wanted += group if self.group_is_feature else []
        return [
            find_column(name, frame.columns)
            for name in dict.fromkeys(wanted)
            if name not in ignored
        ]


def plain_numbers(raw: pd.DataFrame) -> torch.Tensor:
    """Return the cells as the numbers that they are, with true and false as 1 and 0."""
    if not raw.shape[1]:
        raise InputError("no column is left to predict from, besides the label and the group")
    numbers = {}
    for name, cells in raw.items():
        numbers[name] = cells if cells.dtype == float else cells.map(folded).map(_TRUTHS)
        if len(odd := cells[numbers[name].isna()]):
            cause = "is empty" if cells.dtype == float else f"has {str(odd.iloc[0])[:40]!r}"
            raise InputError(
                f"a trained model gets the numbers as they are, but in the column {name!r} row "
                f"{odd.index[0]} {cause}: correct it, list the column under `ignore` or, if the "
                "model was trained on selfhealing's own encoding, set `encode = true`"
            )
    return torch.tensor(pd.DataFrame(numbers).to_numpy(np.float32))


def _combined(columns: pd.DataFrame, missing: Sequence[str]) -> "pd.Series[Any]":
    if not columns.shape[1]:
        return pd.Series("everyone", index=columns.index, name="group")
    if columns.shape[1] == 1:
        return columns.iloc[:, 0]
    names = zip(*(spelt_alike(cells, missing) for _, cells in columns.items()), strict=True)
    return pd.Series([JOINER.join(each) for each in names], name=JOINER.join(columns.columns))
