"""Columns beside the features, as users give them: labels, groups and weights."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from selfhealing._internal.tables.encoding import JOINER, folded
from selfhealing.api.errors import InputError, unknown

MOST_GROUPS = 1000


def check_order(given: Mapping[str, Any]) -> None:
    """Refuse pandas objects whose indexes show that their rows don't line up.

    To align them would be a guess, since an index that was reset looks like one that was kept.
    """
    indexes = {k: v.index for k, v in given.items() if isinstance(v, pd.Series | pd.DataFrame)}
    for (first, one), (second, other) in combinations(indexes.items(), 2):
        if len(one) != len(other) or one.equals(other):
            continue
        reset = any(each.equals(pd.RangeIndex(len(one))) for each in (one, other))
        if one.isin(other).all() if reset else one.isin(other).any():
            raise InputError(
                f"the indexes of {first} and {second} differ in order: align them with .loc or, "
                "to match rows by position, give .to_numpy()"
            )


def from_other_frame(given: Any) -> Any:
    """A polars or Arrow table as a pandas one. Anything else stays as it is."""
    return given.to_pandas() if hasattr(type(given), "to_pandas") else given


def as_frame(given: Any, what: str) -> pd.DataFrame:
    """One column or several, from any array, by position and not by index."""
    if isinstance(given := from_other_frame(given), Tensor):
        given = given.detach().cpu().numpy()
    elif hasattr(given, "__array__") and not isinstance(given, pd.Series | pd.DataFrame):
        given = np.asarray(given)
    try:
        return pd.DataFrame(given).reset_index(drop=True)
    except (ValueError, TypeError):
        raise InputError(f"{what} must have a value for each row, not {given!r:.40}") from None


def as_column(given: Any, what: str, size: int | None = None) -> "pd.Series[Any]":
    """A single column with no empty cell."""
    frame = as_frame(given, what)
    if not len(frame):
        raise InputError(f"{what} has no rows")
    if frame.shape[1] != 1 or (size is not None and len(frame) != size):
        rows = "each row" if size is None else f"each of {size:,} rows"
        raise InputError(f"{what} must have one value for {rows}, not shape {frame.shape}")
    _numbered(frame.iloc[:, 0], what)
    return frame.iloc[:, 0].infer_objects()


def _numbered(cells: "pd.Series[Any]", what: str) -> tuple[np.ndarray[Any, Any], list[str]]:
    """A number for each cell, and the name of each number. An empty cell is refused."""
    if cells.dtype.kind == "f" and not cells.isna().any():
        distinct, codes = np.unique(cells.to_numpy(), return_inverse=True)
        return codes, [str(each) for each in distinct[: MOST_GROUPS + 1].tolist()]
    codes, values = pd.factorize(cells, sort=True)
    names = [str(each) for each in values]
    if (empty := np.array([not name.strip() for name in names] + [True])[codes]).any():
        first = ", ".join(map(str, np.flatnonzero(empty)[:5]))
        raise InputError(f"{what} is empty in {empty.sum():,} rows, first in {first}")
    return codes, names


def group_numbers(
    given: Any, known: Sequence[str] = (), what: str = "groups"
) -> tuple[Tensor, tuple[str, ...]]:
    """Each row's group, and the groups' names. Several columns' combinations are the groups."""
    frame = as_frame(given, what)
    codes, names = np.zeros(len(frame), np.int64), [list[str]()]
    for _, cells in frame.items():
        own, values = _numbered(cells, "the group" if what == "groups" else what)
        distinct, codes = np.unique(codes * (own.max(initial=0) + 1) + own, return_inverse=True)
        if len(distinct) > MOST_GROUPS:
            raise InputError(f"{what} has over {MOST_GROUPS:,} groups: put the values into ranges")
        names = [[*names[each // len(values)], values[each % len(values)]] for each in distinct]
    joined = tuple(JOINER.join(each) for each in names)
    if known and (new := [name for name in joined if name not in known]):
        raise InputError(f"the group {new[0]!r} has no training samples")
    numbers = np.array([known.index(name) for name in joined]) if known else np.arange(len(joined))
    return torch.from_numpy(numbers[codes]), tuple(known or joined)


def class_numbers(cells: "pd.Series[Any]", classes: Sequence[str], what: str) -> Tensor:
    """Each cell's position in `classes`. `1.0` is `1`, and so is True."""
    codes, distinct = pd.factorize(cells)
    numbers = [_class_number(each, classes, what) for each in distinct]
    return torch.tensor(numbers, dtype=torch.long)[torch.tensor(codes)]


def _class_number(value: Any, classes: Sequence[str], what: str) -> int:
    def spelling(each: Any) -> str:
        return {"true": "1", "false": "0"}.get(text := folded(each), text)

    if str(value) in classes:
        return classes.index(str(value))
    if spelling(value) not in (spellings := [spelling(each) for each in classes]):
        raise unknown(f"class in {what}", value if isinstance(value, str) else str(value), classes)
    return spellings.index(spelling(value))


def row_weights(
    sample_weight: Any, class_weight: Any, labels: Tensor, classes: Sequence[str]
) -> Tensor | None:
    """Each row's weight in the loss, as scikit-learn defines the two arguments."""
    if sample_weight is None and class_weight is None:
        return None
    weights = torch.ones(len(labels), dtype=torch.float64)
    if sample_weight is not None:
        given = pd.to_numeric(as_column(sample_weight, "sample_weight", len(labels)), "coerce")
        weights = torch.tensor(given.to_numpy(np.float64))
    if class_weight is not None and (not classes or labels.ndim != 1):
        raise InputError("class_weight needs one class for each row")
    if isinstance(class_weight, Mapping):
        by_class = weights.new_ones(len(classes))
        for name, weight in class_weight.items():
            by_class[_class_number(name, classes, "class_weight")] = weight
        weights = weights * by_class[labels]
    elif isinstance(class_weight, str) and class_weight == "balanced":
        weights = weights / labels.bincount(weights).clamp(min=1e-300)[labels]
    elif class_weight is not None:
        raise InputError("class_weight must be 'balanced', or a mapping from class to weight")
    if not (weights.isfinite().all() and (weights >= 0).all() and weights.any()):
        raise InputError("weights must be finite numbers of 0 or more, and not all zero")
    return weights


def column_name(values: Any) -> str | None:
    """Return the name of a Series, or of a table's only column."""
    columns = list(getattr(values, "columns", ()))
    name = columns[0] if len(columns) == 1 else getattr(values, "name", None)
    return name if isinstance(name, str) and name else None
