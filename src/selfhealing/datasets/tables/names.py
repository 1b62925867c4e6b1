"""Columns of names, such as labels and groups: their empty cells and their spellings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from selfhealing._internal.tables.encoding import categories_of, missing_in
from selfhealing.api.errors import InputError
from selfhealing.datasets.left_out import left_out

MOST_NAMES = 100
EMPTY_GROUP = "(empty)"


def filled(
    frame: pd.DataFrame, column: str, missing: Sequence[str], action: str, remedy: str
) -> pd.DataFrame:
    empty = (categories_of(frame[column], missing_in(frame[column], missing)) == "").to_numpy()
    if empty.any() and action == "refuse":
        rows = ", ".join(map(str, frame.index[empty][:5]))
        where = f"{empty.sum():,} rows, first in rows {rows}" if empty.sum() > 1 else f"row {rows}"
        raise InputError(f"the column {column!r} is empty in {where}: fill it, or set {remedy}")
    if action == "drop":
        left_out(f"as rows where {column!r} is empty", list(frame.index[empty]))
    return frame if action == "keep" else frame[~empty]


def numbered_names(
    cells: "pd.Series[Any]", missing: Sequence[str], by_size: bool
) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """A number for each cell, and for each number its commonest spelling."""
    keys = categories_of(cells, missing_in(cells, missing))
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


def spelt_alike(cells: "pd.Series[Any]", missing: Sequence[str]) -> NDArray[Any]:
    """Each cell in the commonest spelling of its value."""
    numbers, names = numbered_names(cells, missing, by_size=False)
    return np.array(names, object)[numbers]
