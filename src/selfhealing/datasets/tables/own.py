"""Users' own tables."""

import pandas as pd

from selfhealing.api.errors import InputError
from selfhealing.api.options import UserPath
from selfhealing.api.table import GroupedTable
from selfhealing.datasets.frames import read_frame
from selfhealing.datasets.tables.source import Tabular, Text


class OwnTable(Tabular):
    """A CSV, Excel (.xlsx) or Parquet file with a row for each person.

    A CSV file may be separated by commas, semicolons, tabs or bars. The header is the first of the
    top 50 rows that names the label and the group, in any case. A label or group may have 100
    values.

    The encoding is fitted on training rows alone. Numbers are filled with their median and
    standardised. Other columns, dates included, become one-hot: the 100 commonest values that occur
    at least twice, ignoring case, with missing as a value. A file may hold 2 GiB unpacked and 200
    million cells.
    """

    path: UserPath
    """The file. A relative path counts from the experiment file."""
    sheet: Text | None = None
    """The Excel sheet, if several have the label and group columns."""
    encoding: str = "utf-8-sig"
    """The encoding of a text file."""

    def frame(self) -> pd.DataFrame:
        return read_frame(self.path, self.named_columns, self.encoding, self.sheet)

    def table(self) -> GroupedTable:
        try:
            return super().table()
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
