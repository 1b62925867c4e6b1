"""Fitting the encoding of a table's columns with scikit-learn."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from selfhealing._internal.tables.disclosure import fewest_holders, rounded
from selfhealing._internal.tables.encoding import (
    Categorical,
    Encoding,
    Numeric,
    categories_of,
    missing_in,
)
from selfhealing.api.errors import InputError

MOST_CATEGORIES = 100


class NoColumns(InputError):
    """No column gives a feature."""


def fitted_encoding(
    training: pd.DataFrame,
    missing: tuple[str, ...],
    weights: NDArray[Any] | None = None,
    people: NDArray[Any] | None = None,
) -> Encoding:
    """Floats are filled with their median and standardised. Other columns become one-hot.

    `people` says whose each row is, for an encoding that may be shared apart from its table. Its
    figures are then rounded, and it names only values that several people have.
    """
    amounts = _numeric(training.loc[:, training.dtypes == np.float64], weights)
    if people is not None:
        amounts = {name: _coarse(column, training[name]) for name, column in amounts.items()}
    columns = [
        amounts.get(str(name)) or _named(str(name), cells, missing, people)
        for name, cells in training.items()
    ]
    encoding = Encoding(columns=tuple(each for each in columns if each.features), missing=missing)
    if not encoding.columns:
        raise NoColumns("no column is left to predict from, besides the label and the group")
    return encoding


def _numeric(cells: pd.DataFrame, weights: NDArray[Any] | None) -> dict[str, Numeric]:
    if not len(cells.columns):
        return {}
    if len(large := (sizes := cells.abs().max())[sizes > 1e150]):
        raise InputError(f"the column {large.index[0]!r} has {large.iloc[0]:g}, too large to scale")
    fills = cells.median().fillna(0.0)
    scaler = StandardScaler().fit(cells.fillna(fills).to_numpy(), sample_weight=weights)
    return {
        str(name): Numeric(name=str(name), fill=fill, mean=mean, scale=scale)
        for name, fill, mean, scale in zip(cells, fills, scaler.mean_, scaler.scale_, strict=True)
    }


def _coarse(column: Numeric, cells: "pd.Series[Any]") -> Numeric:
    """Round its figures. Where few cells are known, or few aren't 0, exact ones give those away."""
    varies = cells.max() > cells.min()
    spread = float(cells.std()) if varies else abs(column.mean) or 1.0
    scale = column.scale if varies else spread
    return Numeric(
        name=column.name,
        fill=rounded(column.fill, spread),
        mean=rounded(column.mean, spread),
        scale=rounded(scale, scale),
    )


def _named(
    name: str, cells: "pd.Series[Any]", missing: tuple[str, ...], people: NDArray[Any] | None
) -> Categorical:
    """A missing value is a category too. A rare one, such as an id, gets no feature."""
    rows, distinct = pd.factorize(cells)
    texts = categories_of(values := pd.Series(distinct), missing_in(values, missing))
    names, numbers = np.unique(np.array([*texts, ""], object), return_inverse=True)
    held, fewest = numbers[rows], 2
    if people is not None:
        held = pd.unique(people * len(names) + held) % len(names)  # once for each person
        fewest = fewest_holders(len(pd.unique(people)))
    encoder = OneHotEncoder(min_frequency=fewest, max_categories=MOST_CATEGORIES + 1)
    rare = encoder.fit(held[:, None]).infrequent_categories_[0]
    common = np.setdiff1d(encoder.categories_[0], [] if rare is None else rare)
    return Categorical(name=name, categories=tuple(names[common]))
