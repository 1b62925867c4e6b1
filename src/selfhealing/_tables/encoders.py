"""Fitting the encoding of a table's columns with scikit-learn."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from selfhealing._tables.encoding import Categorical, Encoding, Numeric, categories_of, missing_in
from selfhealing.api.errors import InputError

MOST_CATEGORIES = 100


class NoColumns(InputError):
    """No column gives a feature."""


def fitted_encoding(
    training: pd.DataFrame, missing: tuple[str, ...], weights: NDArray[Any] | None = None
) -> Encoding:
    """Floats are filled with their median and standardised. Other columns become one-hot."""
    amounts = _numeric(training.loc[:, training.dtypes == np.float64], weights)
    columns = [
        amounts.get(str(name)) or _named(str(name), cells, missing)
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


def _named(name: str, cells: "pd.Series[Any]", missing: tuple[str, ...]) -> Categorical:
    """A missing value is a category too. One seen only once, such as an id, gets no feature."""
    rows, distinct = pd.factorize(cells)
    texts = categories_of(values := pd.Series(distinct), missing_in(values, missing))
    names, numbers = np.unique(np.array([*texts, ""], object), return_inverse=True)
    encoder = OneHotEncoder(min_frequency=2, max_categories=MOST_CATEGORIES + 1)
    rare = encoder.fit(numbers[rows, None]).infrequent_categories_[0]
    common = np.setdiff1d(encoder.categories_[0], [] if rare is None else rare)
    return Categorical(name=name, categories=tuple(names[common]))
