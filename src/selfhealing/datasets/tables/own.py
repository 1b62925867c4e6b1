"""Users' own tables."""

import warnings
from contextlib import suppress
from pathlib import Path

import pandas as pd
from torch import Tensor

from selfhealing._internal.tables.encoding import Categorical, Encoding, Numeric, find_column
from selfhealing.api.errors import InputError, UnknownNameError
from selfhealing.api.options import UserPath
from selfhealing.api.table import GroupedTable
from selfhealing.datasets.frames import read_frame
from selfhealing.datasets.tables.numbers import with_numbers
from selfhealing.datasets.tables.source import Tabular, Text, plain_numbers
from selfhealing.datasets.texts.labelled import LABELS, label_column


class OwnTable(Tabular):
    """A CSV, Excel (.xlsx) or Parquet file with a row for each person.

    A CSV file may be separated by commas, semicolons, tabs or bars. The header is the first of the
    top 50 rows that names the label and the group, in any case. A label or group may have 100
    values.

    A trained model of your own gets the numbers as they are, in the order of the columns, and its
    budgets are in their units. One that a run trained gets that run's encoding.

    Otherwise an encoding is fitted on training rows alone. Numbers are filled with their median and
    standardised. Other columns, dates included, become one-hot: the 100 commonest values that occur
    at least twice, ignoring case, with missing as a value. A file may hold 2 GiB unpacked and 200
    million cells.
    """

    label: Text = ""
    """The column to predict. One with a usual name, such as `label` or `target`, is found."""
    path: UserPath
    """The file. A relative path counts from the experiment file."""
    sheet: Text | None = None
    """The Excel sheet, if several have the label and group columns."""
    encoding: str = "utf-8-sig"
    """The encoding of a text file."""

    def frame(self) -> pd.DataFrame:
        return read_frame(self.path, self.named_columns, self.encoding, self.sheet)

    def inputs_in(self, path: Path, encoding: Encoding) -> Tensor:
        """Return the rows of another file with this table's features. It needs no labels."""
        names = [column.name for column in encoding.columns]
        coded = {column.name for column in encoding.columns if isinstance(column, Categorical)}
        try:
            frame = read_frame(path, names, self.encoding)
            frame = frame[[find_column(name, frame.columns) for name in names]]
            raw = with_numbers(
                frame.set_axis(names, axis=1), coded, ("", *self.missing), self.decimal
            )
            is_plain = encoding.columns == tuple(Numeric(name=name) for name in names)
            return plain_numbers(raw) if is_plain else encoding.encode(raw)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def _table(self, encoding: Encoding | None, as_given: bool, whole: bool) -> GroupedTable:
        try:
            named = self.model_copy(update={"label": self.label or self._usual_label()})
            return Tabular._table(named, encoding, as_given, whole)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None

    def _usual_label(self) -> str:
        for name in LABELS:
            with suppress(UnknownNameError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the second reading gives them
                needed = name, *self.named_columns[1:]
                return label_column(read_frame(self.path, needed, self.encoding, self.sheet))
        read_frame(self.path, self.named_columns[1:], self.encoding, self.sheet)  # a bad group?
        raise InputError(
            "no column is called label, target, class or y: name it as `label`, as in "
            "--set data.label=income"
        )
