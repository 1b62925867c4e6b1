"""An estimator's `X`, from raw columns or a sparse matrix, as inputs for a network.

- `X`: A pandas or polars frame, an array, a list of rows or a sparse matrix.
- Numbers and dates: They are standardised, and a missing one gets the median.
- Strings and categories: Each of the 100 commonest values gets a feature, whatever its case, if
  five people have it. Under 50 people, a tenth of them will do, or two. A missing value is a
  category.
- A sparse matrix: It stays sparse, and each column is scaled by its largest size.
- `groups`: One column or several, by name or position. The groups are their combinations. The model
  doesn't see these columns unless `group_is_feature=True`, so `predict` needs none of them.
- `fit(..., sensitive_features=)`: The groups' values, when they aren't columns of `X`.
- `sample_weight`, `class_weight`: They weigh the loss. Requirements count every row once.

Under requirements, a linear classifier minimises cross-entropy plus a smoothed error rate, which
keeps more accuracy.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api.types import infer_dtype
from scipy import sparse
from sklearn.preprocessing import MaxAbsScaler
from torch import Tensor

from selfhealing._internal.tables.encoders import MOST_CATEGORIES, fitted_encoding
from selfhealing._internal.tables.encoding import MISSING, Encoding, categories_of, find_column
from selfhealing.api.data import Rows, Samples
from selfhealing.api.errors import InputError
from selfhealing.api.requirements import Part, Task
from selfhealing.harness.requirements.tasks import SparseRows

_MOST_DENSE = 1000
"""A batch with more sparse features than this is quicker to multiply than to make dense."""
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")
_TIMES = ("datetime64", "datetime", "date")


@dataclass(frozen=True)
class DenseRows:
    features: Tensor

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.features.index_select(0, rows)  # several times quicker than indexing


def group_positions(groups: Any, names: Sequence[str]) -> list[int]:
    """Where the group columns are. Each is given by name, or by position."""
    given = [] if groups is None else list(groups) if isinstance(groups, list | tuple) else [groups]
    for each in given:
        if not isinstance(each, str | int | np.integer):
            raise InputError("`groups` names columns: give values as fit(..., sensitive_features=)")
        if not isinstance(each, str) and not -len(names) <= each < len(names):
            raise InputError(f"there is no column {each}: X has {len(names)}")
    return [
        names.index(find_column(each, names)) if isinstance(each, str) else int(each) % len(names)
        for each in given
    ]


def columns_at(X: Any, positions: list[int]) -> Any:
    return X.iloc[:, positions] if isinstance(X, pd.DataFrame) else X[:, positions].toarray()


def with_days(frame: Any) -> Any:
    """`frame` with its dates and durations as numbers of days. A matrix stays as it is."""
    if not isinstance(frame, pd.DataFrame):
        return frame
    days, day = {}, pd.Timedelta(days=1)
    for name, cells in frame.items():
        if cells.dtype.kind == "m":
            days[str(name)] = pd.to_timedelta(cells) / day
        elif cells.dtype.kind in "MO" and infer_dtype(cells) in _TIMES:
            days[str(name)] = (pd.to_datetime(cells, utc=True) - pd.Timestamp(0, tz="UTC")) / day
    return frame.assign(**days) if days else frame


def _typed(cells: "pd.Series[Any]") -> "pd.Series[Any]":
    """Floats for amounts. Texts are amounts if all are numbers, and too many to be codes."""
    if infer_dtype(cells) in _NUMBERS:
        return pd.Series(cells.to_numpy(np.float64, na_value=np.nan), cells.index)
    if isinstance(cells.dtype, pd.CategoricalDtype) or cells.nunique() <= MOST_CATEGORIES:
        return cells
    numbers = pd.to_numeric(cells.astype(object), errors="coerce").astype(np.float64)
    return numbers if (categories_of(cells[numbers.isna()], MISSING) == "").all() else cells


def encoded(
    frame: pd.DataFrame, training: Part, people: Tensor, coded: Sequence[str]
) -> tuple[Rows, Encoding]:
    """The features of every row, by an encoding that is fitted on the `training` rows alone."""
    ids = training.samples.ids
    seen = frame.iloc[ids.numpy()]
    typed = {k: cells.astype(object) if k in coded else _typed(cells) for k, cells in seen.items()}
    weights = None if training.weights is None else training.weights.numpy()
    encoding = fitted_encoding(pd.DataFrame(typed), MISSING, weights, people[ids].numpy())
    return DenseRows(encoding.encode(frame)), encoding


def scaled(matrix: Any, training: Tensor, unused: Sequence[int]) -> tuple[Rows, Tensor]:
    """A sparse matrix with each column's largest size made 1, and the factors that did so."""
    if np.isnan(matrix.data).any():
        raise InputError("a sparse X can't hold NaN: its missing values are its zeros")
    factors = 1 / MaxAbsScaler().fit(matrix[training.numpy()]).scale_.astype(np.float64)
    factors[list(unused)] = 0
    product = sparse.csr_array(matrix @ sparse.diags_array(factors))
    return SparseRows(product, dense=matrix.shape[1] <= _MOST_DENSE), torch.from_numpy(factors)


def with_inputs(
    task: Task, X: Any, people: Tensor, positions: list[int], seen: bool
) -> tuple[Task, Tensor | None]:
    """Give `task` with `X` as its inputs and, if that is sparse, the factors that scaled it.

    `people` says whose each row is. The groups' columns, at `positions`, are inputs if `seen`.
    """
    training, factors = task.train.samples.ids, None
    if sparse.issparse(X):
        source, factors = scaled(X, training, [] if seen else positions)
    else:
        groups = list(X.columns[positions])
        used = with_days(X if seen else X.drop(columns=groups))
        source, encoding = encoded(used, task.train, people, groups)
        task = replace(task, columns=encoding.features, encoding=encoding)
    return with_source(task, source), factors


def with_source(task: Task, source: Rows) -> Task:
    def filled(part: Part) -> Part:
        return replace(part, samples=Samples(source, part.samples.labels, part.samples.ids))

    held_out = filled(task.held_out) if task.held_out else None
    return replace(task, train=filled(task.train), held_out=held_out)
