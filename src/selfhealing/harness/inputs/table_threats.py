"""Threats to tables, whose limits go by column name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from selfhealing._internal.registry.threats import members, without_target
from selfhealing._internal.tables.encoding import Categorical, Encoding, Numeric
from selfhealing.api.errors import InputError
from selfhealing.api.table import ColumnThreat
from selfhealing.api.threat import Ball
from selfhealing.harness.inputs.threats import each_threat, parse_threat

UNIT = (0, 1)
"""The default bounds. A table whose limits go by name has none unless they are given."""


def on_table(threat: Any, encoding: Encoding, bounds: Mapping[str, Any] | None = None) -> Any:
    """Tell `threat` the table's columns, and `bounds` for those that it gives none."""
    categorical = any(isinstance(column, Categorical) for column in encoding.columns)

    def with_columns(member: Any) -> Any:
        if isinstance(member, ColumnThreat):
            return member.for_table(encoding, bounds or {})
        one_budget_for_all = type(member) is Ball and not np.ndim(member.eps) and member.eps
        if bounds or (categorical and one_budget_for_all):
            numeric = (column.name for column in encoding.columns if isinstance(column, Numeric))
            name = next(numeric, "age")
            raise InputError(f'on a table, limits go by column name: eps = {{ "{name}" = 2 }}')
        return member

    return each_threat(with_columns, threat)


def for_frame(threat: Any, bounds: Any, data: Any) -> tuple[Any, Any]:
    """Return the threat and the bounds, of which both may name a numeric DataFrame's columns."""
    frame = data[0] if isinstance(data, tuple | list) and len(data) else data
    if threat is None or not isinstance(frame, pd.DataFrame):
        return threat, bounds
    if len(frame.select_dtypes(exclude=["number", "bool"]).columns):
        return threat, bounds
    encoding = Encoding(columns=tuple(Numeric(name=str(name)) for name in frame.columns))
    return by_column(threat, bounds, encoding)


def by_column(threat: Any, bounds: Any, encoding: Encoding) -> tuple[Any, Any]:
    """Move bounds that go by name into the threat. Return it, and the bounds that are left."""
    named = bounds if isinstance(bounds, Mapping) else None
    threat = on_table(parse_threat(threat), encoding, named)
    by_name = all(isinstance(without_target(member), ColumnThreat) for member in members(threat))
    if by_name and (named is not None or bounds is UNIT):
        return threat, None
    return threat, bounds
