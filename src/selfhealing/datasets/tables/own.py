"""Users' own tables."""

import pandas as pd

from selfhealing.api.errors import InputError
from selfhealing.api.options import UserPath
from selfhealing.api.table import GroupedTable
from selfhealing.datasets.frames import read_frame
from selfhealing.datasets.tables.source import Tabular, Text


class OwnTable(Tabular):
    """A CSV, Excel (.xlsx) or Parquet file with a row for each person."""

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
