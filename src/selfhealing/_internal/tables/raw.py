"""A table as an estimator takes it, written as a tensor of numbers that attacks can move.

A column of categories becomes a 0/1 feature for each. A column of numbers with gaps gets a further
feature that marks them, and which has no budget, so a missing value stays missing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from selfhealing._internal.tables.encoding import Categorical, Encoding, Numeric
from selfhealing.api.errors import InputError


class RawTable:
    def __init__(self, given: Any, known: Mapping[Any, Sequence[Any]]) -> None:
        """`given` is a DataFrame or a 2-d array. `known` has categories that it may lack."""
        given = given.detach().cpu() if isinstance(given, Tensor) else given
        self.named = isinstance(given, pd.DataFrame)
        frame = given if self.named else pd.DataFrame(np.asarray(given))
        if not frame.columns.is_unique or frame.empty:
            raise InputError("the table is empty" if frame.empty else "two columns share a name")
        self.types, self.index = frame.dtypes, frame.index
        self.categories: dict[Any, pd.Index[Any]] = {}
        self.places: dict[Any, slice] = {}
        self.gaps: dict[Any, int] = {}
        """The feature that marks a column's missing values."""
        marks: dict[Any, Any] = {}
        parts, width = [], 0
        for name, cells in frame.items():
            if name in known or not pd.api.types.is_numeric_dtype(cells):
                own = cells.cat.categories if cells.dtype == "category" else ()
                values = pd.Series([*own, *known.get(name, ()), *cells.unique()], dtype=object)
                self.categories[name] = pd.Index(values.where(values.notna(), np.nan).unique())
                cells = cells.astype(object).where(cells.notna(), np.nan)
                codes = self.categories[name].get_indexer(pd.Index(cells))
                parts.append(np.equal.outer(codes, np.arange(len(self.categories[name]))))
            else:
                numbers = cells.to_numpy(float, na_value=np.nan)
                marks |= {name: gaps[:, None]} if (gaps := np.isnan(numbers)).any() else {}
                parts.append(np.where(gaps, next(iter(numbers[~gaps]), 0), numbers)[:, None])
            self.places[name] = slice(width, width := width + parts[-1].shape[1])
        self.gaps = {name: width + at for at, name in enumerate(marks)}
        single = (self.types == np.float32).all()
        self.values = torch.tensor(
            np.hstack([*parts, *marks.values()]).astype("f" if single else "d")
        )

    @property
    def encoding(self) -> Encoding:
        columns = [
            Categorical(name=str(name), categories=tuple(map(str, self.categories[name])))
            if name in self.categories
            else Numeric(name=str(name))
            for name in self.places
        ]
        return Encoding(columns=(*columns, *(Numeric(name=f"gaps in {n}") for n in self.gaps)))

    def __call__(self, inputs: Tensor) -> Any:
        """`inputs` in the form of the table."""
        values = inputs.detach().cpu().numpy().copy()
        for name, mark in self.gaps.items():
            values[values[:, mark] > 0.5, self.places[name]] = np.nan
        if not self.named and not self.categories:
            return values[:, : len(self.places)]
        frame = pd.DataFrame({n: self._cells(n, values[:, at]) for n, at in self.places.items()})
        return frame if self.named else frame.to_numpy()

    def _cells(self, name: Any, values: Any) -> Any:
        kind = self.types[name]
        if name in self.categories:
            cells = pd.Series(self.categories[name].take(values.argmax(1)))
            if kind == "category":
                known = self.categories[name].dropna()
                return cells.astype(
                    kind if len(known) == len(kind.categories) else pd.CategoricalDtype(known)
                )
            return cells if cells.hasnans and kind.kind in "biu" else cells.astype(kind)
        whole = isinstance(kind, np.dtype) and kind.kind in "biu"
        same = whole and (values[:, 0].astype(kind) == values[:, 0]).all()
        return values[:, 0].astype(kind) if same else values[:, 0]
