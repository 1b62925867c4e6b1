"""Which columns hold numbers, and whether a comma or a point marks their decimals."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd

from selfhealing._internal.tables.encoding import folded
from selfhealing.api.errors import InputError

_UNITS = re.compile(r"[$€£¥%]")
_ACCOUNTING = re.compile(r"^\( ?(.+?) ?\)$|^(.+)-$")
"""Negative amounts written as (5) or 5-."""
_SPELLINGS = {
    decimal: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+|\d+)(?:[{decimal}]\d*)?"
        rf"|[{decimal}]\d+)(?:e[+-]?\d+)?"
    )
    for decimal, thousands in ((".", ","), (",", "."))
}


def _number(cell: object, text: str, decimal: str) -> float:
    """The value of a cell whose folded form is `text`, or NaN if it is no number."""
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, int | float | np.number) else np.nan
    text = _UNITS.sub("", text).replace("−", "-").strip()
    text = _ACCOUNTING.sub(r"-\1\2", text)
    if not _SPELLINGS[decimal].fullmatch(text):
        return np.nan
    return float(re.sub(rf"[^\de+\-{decimal}]", "", text).replace(",", "."))


class _Column:
    """A column read both ways."""

    def __init__(self, name: str, cells: "pd.Series[Any]", missing: Collection[str]) -> None:
        self.name, self.cells = name, cells
        codes, distinct = pd.factorize(cells)
        pairs = [(cell, folded(cell)) for cell in distinct]
        self.filled = np.array([text not in missing for _, text in pairs] + [False])[codes]
        self.values = {}
        for decimal in _SPELLINGS:
            values = np.array([*(_number(*pair, decimal) for pair in pairs), np.nan])[codes]
            self.values[decimal] = np.where(self.filled & np.isfinite(values), values, np.nan)
        readable = np.isfinite(self.values["."]) | np.isfinite(self.values[","])
        self.numeric = readable.sum() > 0.5 * self.filled.sum()
        self.marks = [mark for mark in _SPELLINGS if not self._unread(mark).any()]

    def _unread(self, mark: str) -> Any:
        return self.filled & np.isnan(self.values[mark])

    def _example(self, among: Any) -> str:
        row = int(np.argmax(among))
        return f"row {self.cells.index[row]} has {str(self.cells.iloc[row])[:40]!r}"

    def read(self, allowed: Iterable[str], likely: Collection[str]) -> Any:
        """Its values by one of the `allowed` marks. Where both fit, `likely` must settle it."""
        marks = [mark for mark in allowed if mark in self.marks]
        if not marks:
            unread = min(map(self._unread, allowed), key=np.sum)
            raise InputError(
                f"the column {self.name!r} holds numbers, but {self._example(unread)}: correct "
                "it, add it to `missing`, or list the column under `categorical`"
            )
        differ = self.filled & (self.values["."] != self.values[","])
        if len(marks) == 2 and differ.any():
            if len(likely) != 1:
                raise InputError(
                    f"in the column {self.name!r}, {self._example(differ)}, which can be read in "
                    "two ways: set `decimal` to '.' or ','"
                )
            marks = list(likely)
        return self.values[marks[0]]


def with_numbers(
    frame: pd.DataFrame, categorical: Collection[str], missing: Iterable[str], decimal: str | None
) -> pd.DataFrame:
    """`frame` with floats in its columns of numbers, and objects in the others."""
    absent = set(map(folded, missing))
    read = [_Column(name, frame[name], absent) for name in frame.columns if name not in categorical]
    numeric = [column for column in read if column.numeric]
    likely = {column.marks[0] for column in numeric if len(column.marks) == 1}
    if not likely and frame.attrs.get("separator") == ",":
        likely = {"."}
    values = {column.name: column.read(decimal or ".,", likely) for column in numeric}
    columns = {name: values.get(name, frame[name].astype(object)) for name in frame.columns}
    return pd.DataFrame(columns, index=frame.index)
