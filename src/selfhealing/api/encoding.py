"""From a table's raw columns to features, in a form that is saved as JSON."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from selfhealing.api.errors import InputError, unknown
from selfhealing.api.options import Options

MISSING = ("", "?", "-", "na", "n/a", "nan", "null", "#n/a")
"""What a cell without a value holds, in any case."""


def folded(cell: object) -> str:
    """One spelling for cells that mean the same: `Male ` and `male`, `1.0` and `1`."""
    text = " ".join(unicodedata.normalize("NFKC", str(cell)).casefold().split())
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


def column_key(name: object) -> str:
    """A column's name, whatever its case and the marks between its words."""
    return re.sub(r"[\s_-]+", "", folded(name))


def find_column(name: str, columns: Iterable[Any]) -> Any:
    """The one of `columns` that the user means by `name`."""
    known = list(columns)
    found = [each for each in known if column_key(each) == column_key(name)]
    if not found:
        raise unknown("column", name, map(str, known))
    if len(found) > 1:
        raise InputError(f"{len(found)} columns are named {name!r}: rename all but one")
    return found[0]


def categories_of(cells: "pd.Series[Any]", missing: Iterable[str]) -> "pd.Series[str]":
    """Each cell's folded text, which is empty where the value is missing."""
    codes, distinct = pd.factorize(cells)
    absent = set(map(folded, missing))
    texts = ["" if text in absent else text for text in map(folded, distinct)]
    return pd.Series(np.array([*texts, ""], dtype=object)[codes], index=cells.index, dtype=object)


class Numeric(Options):
    """A column of numbers, which gives the feature (value − mean) / scale."""

    name: str
    fill: float = 0.0
    """Stands in for a missing value."""
    mean: float = 0.0
    scale: float = 1.0

    @property
    def features(self) -> list[str]:
        return [self.name]

    def encode(self, cells: "pd.Series[Any]", missing: Iterable[str]) -> NDArray[np.float32]:
        values = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
        odd = cells[~np.isfinite(values)]
        if len(odd := odd[categories_of(odd, missing) != ""]):
            raise InputError(
                f"the column {self.name!r} must hold numbers, but row {odd.index[0]} "
                f"has {str(odd.iloc[0])[:40]!r}"
            )
        values = np.where(np.isnan(values), self.fill, values)
        return ((values - self.mean) / self.scale).clip(-1e6, 1e6).astype(np.float32)[:, None]


class Categorical(Options):
    """A column of names, which gives a 0/1 feature for each. Any other name gives zeros."""

    name: str
    categories: tuple[str, ...]

    @property
    def features(self) -> list[str]:
        return [f"{self.name}={category}" for category in self.categories]

    def encode(self, cells: "pd.Series[Any]", missing: Iterable[str]) -> NDArray[np.float32]:
        codes = pd.Index(self.categories).get_indexer(pd.Index(categories_of(cells, missing)))
        return np.equal.outer(codes, np.arange(len(self.categories))).astype(np.float32)


class Encoding(Options):
    """How each column that a model uses becomes features."""

    columns: tuple[Categorical | Numeric, ...]
    missing: tuple[str, ...] = MISSING

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(name for column in self.columns for name in column.features)

    def encode(self, frame: pd.DataFrame) -> Tensor:
        """The features of each row. Columns are found by name, and others are ignored."""
        parts = [
            column.encode(frame[find_column(column.name, frame.columns)], self.missing)
            for column in self.columns
        ]
        return torch.from_numpy(np.hstack(parts))
