"""Threats to tables, whose limits go by column name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from selfhealing._internal.registry.threats import members, without_target
from selfhealing._internal.tables.encoding import Categorical, Encoding, Numeric
from selfhealing.api.errors import InputError
from selfhealing.api.options import parse
from selfhealing.api.threat import Ball
from selfhealing.harness.inputs.threats import each_threat, parse_threat

UNIT = (0, 1)
"""The default bounds. A table whose limits go by name has none unless they are given."""


def on_table(threat: Any, encoding: Encoding, bounds: Mapping[str, Any] | None = None) -> Any:
    """`threat`, knowing the table's columns, and with `bounds` for those that it gives none."""

    def bound(each: Any) -> Any:
        if "encoding" in getattr(type(each), "model_fields", ()):
            if twice := each.bounds.keys() & (bounds or {}):
                raise InputError(f"the bounds of {min(twice)!r} are given twice: keep one")
            known = {"encoding": encoding, "bounds": {**(bounds or {}), **each.bounds}}
            return parse(type(each), {**dict(each), **known})
        categorical = any(isinstance(column, Categorical) for column in encoding.columns)
        if bounds or (categorical and type(each) is Ball and not np.ndim(each.eps) and each.eps):
            name = next((c.name for c in encoding.columns if isinstance(c, Numeric)), "age")
            raise InputError(f'on a table, limits go by column name: eps = {{ "{name}" = 2 }}')
        return each

    return each_threat(bound, threat)


def for_frame(threat: Any, bounds: Any, data: Any) -> tuple[Any, Any]:
    """The threat and the bounds, where both may go by the names of a DataFrame's columns."""
    frame = data[0] if isinstance(data, tuple | list) and len(data) else data
    if (
        threat is None
        or not isinstance(frame, pd.DataFrame)
        or frame.select_dtypes(exclude=["number", "bool"]).shape[1]
    ):
        return threat, bounds
    encoding = Encoding(columns=tuple(Numeric(name=str(name)) for name in frame.columns))
    return by_column(threat, bounds, encoding)


def by_column(threat: Any, bounds: Any, encoding: Encoding) -> tuple[Any, Any]:
    named = bounds if isinstance(bounds, Mapping) else None
    threat = on_table(parse_threat(threat), encoding, named)
    by_name = all(hasattr(without_target(each), "encoding") for each in members(threat))
    return threat, None if by_name and (named is not None or bounds is UNIT) else bounds
