"""A file of a model's predictions, with the labels and the groups beside them."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from selfhealing._internal.tables.encoding import MISSING, find_column, folded
from selfhealing.api.errors import InputError
from selfhealing.api.options import Options, UserPath
from selfhealing.datasets.frames import read_frame
from selfhealing.datasets.tables.names import filled, spelt_alike
from selfhealing.datasets.tables.numbers import with_numbers


class PredictionFile(Options):
    """Its options mean what those of a table do."""

    path: UserPath
    prediction: str
    label: str | None
    previous: str | None
    groups: tuple[str, ...]
    ids: str | None = None
    scores: str | None = None
    sample_weight: str | None = None
    within: tuple[str, ...] = ()
    empty_groups: Literal["refuse", "drop", "keep"] = "refuse"
    missing: tuple[str, ...] = MISSING
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None
    encoding: str = "utf-8-sig"

    def read(self) -> dict[str, Any]:
        """The columns, under the names of `audit`'s arguments."""
        try:
            return self._columns()
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None

    def _columns(self) -> dict[str, Any]:
        given = {"y_true": self.label, "y_pred": self.prediction, "previous": self.previous}
        wanted = {key: name for key, name in given.items() if name is not None}
        amounts = {"scores": self.scores, "sample_weight": self.sample_weight}
        others = filter(None, [*self.groups, *self.within, self.ids, *amounts.values()])
        frame = read_frame(self.path, [*wanted.values(), *others], self.encoding, self.sheet)
        outcomes = {key: find_column(name, frame.columns) for key, name in wanted.items()}
        groups = list(dict.fromkeys(find_column(name, frame.columns) for name in self.groups))
        within = list(dict.fromkeys(find_column(name, frame.columns) for name in self.within))
        missing = ("", *self.missing)
        for name in (*groups, *within):
            frame = filled(frame, name, missing, self.empty_groups, "--empty-groups drop or keep")
        for name in outcomes.values():
            filled(frame, name, missing, "refuse", "--missing")
        if frame.empty:
            raise InputError("it has no rows")
        if {folded(each) for each in frame[groups].iloc[-1]} & {"total", "totals", "sum"}:
            raise InputError(f"row {frame.index[-1]} is a total of the others: delete it")
        raw = frame[list(dict.fromkeys(outcomes.values()))]
        values = with_numbers(raw, (), missing, self.decimal)
        if not (values.dtypes == np.float64).all():  # one spelling of a class in all the columns
            names = spelt_alike(pd.Series(raw.to_numpy().T.ravel(), name="the labels"), missing)
            values = pd.DataFrame(names.reshape(raw.shape[::-1]).T, columns=raw.columns)
        by_group = pd.DataFrame({name: spelt_alike(frame[name], missing) for name in groups})
        found: dict[str, Any] = {key: values[name] for key, name in outcomes.items()}
        for key, name in amounts.items():
            if name is not None:
                filled(
                    frame, name := find_column(name, frame.columns), missing, "refuse", "--missing"
                )
                found[key] = with_numbers(frame[[name]], (), missing, self.decimal)[name]
        if within:
            found["within"] = pd.DataFrame({n: spelt_alike(frame[n], missing) for n in within})
        if self.ids is not None:
            found["ids"] = frame[find_column(self.ids, frame.columns)].astype(str).str.strip()
        found["features"] = frame.astype(str)
        found = {key: each.reset_index(drop=True) for key, each in found.items()}
        return {"y_true": None, **found, "groups": by_group if groups else None}
