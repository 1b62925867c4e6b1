"""From a table's raw columns to features, in a form that is saved as JSON."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from selfhealing._internal.tables.disclosure import rounded
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.options import Options

MISSING = ("", "?", "-", "na", "n/a", "nan", "null", "#n/a")
"""What a cell without a value holds, in any case."""
JOINER = " & "
"""Between the values of several group columns, in the name of their combination."""
_NO_AND_YES = (("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive"))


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


def usual_positive(classes: Sequence[str]) -> int | None:
    """The position of the class that means yes, for two classes such as 0 and 1."""
    spellings = [folded(each) for each in classes]
    return next((spellings.index(p[1]) for p in _NO_AND_YES if {*p} == {*spellings}), None)


def both_classes(name: str, others: Iterable[Any]) -> tuple[str, ...]:
    """Two classes where only `name` occurs: its usual partner, or else one of `others`."""
    usual = [each for pair in _NO_AND_YES if folded(name) in pair for each in pair]
    candidates = [str(each) for each in (*others, *usual) if each is not None]
    return name, next((each for each in candidates if folded(each) != folded(name)), "other")


def missing_in(cells: "pd.Series[Any]", missing: Iterable[str]) -> tuple[str, ...]:
    """What means a missing value in this column. `NA` among codes such as `EU` is a code too."""
    absent = {folded(each) for each in missing}
    texts = {str(each).strip() for each in cells.dropna().unique()}
    others = [] if "NA" not in texts else [each for each in texts if folded(each) not in absent]
    coded = all(re.fullmatch("[A-Z]{2,5}", each) and each not in ("YES", "TRUE") for each in others)
    return tuple(absent - {"na"} if coded and any(len(each) == 2 for each in others) else absent)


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
        if len(odd) and len(odd := odd[categories_of(odd, missing) != ""]):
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
        rows, distinct = pd.factorize(cells)
        absent = {folded(each) for each in missing} - set(self.categories)
        texts = [*categories_of(pd.Series(distinct), absent), ""]
        one_hot = np.equal.outer(np.array(texts, object), self.categories)
        return np.asarray(one_hot, np.float32)[rows]


class Encoding(Options):
    """How each column that a model uses becomes features."""

    columns: tuple[Categorical | Numeric, ...]
    missing: tuple[str, ...] = MISSING

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(name for column in self.columns for name in column.features)

    def stored(self) -> dict[str, Any]:
        """Give it as JSON values. A median is somebody's cell, so each fill is rounded."""
        stored = self.model_dump(mode="json")
        for column in stored["columns"]:
            if "fill" in column:
                column["fill"] = rounded(column["fill"], column["scale"], digits=3)
        return stored

    def encode(self, frame: pd.DataFrame) -> Tensor:
        """The features of each row. Columns are found by name, and others are ignored."""
        features = np.empty((len(frame), len(self.features)), np.float32)
        exact, start = frame.columns.is_unique, 0
        for column in self.columns:
            known = exact and column.name in frame.columns
            name = column.name if known else find_column(column.name, frame.columns)
            end = start + len(column.features)
            features[:, start:end], start = column.encode(frame[name], self.missing), end
        return torch.from_numpy(features)
