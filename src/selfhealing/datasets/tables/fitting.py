"""Fitting the encoding of a table's columns with scikit-learn."""

from typing import Any

import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from selfhealing.api.encoding import Categorical, Encoding, Numeric, categories_of
from selfhealing.api.errors import InputError

MOST_CATEGORIES = 100


def fitted_encoding(training: pd.DataFrame, missing: tuple[str, ...]) -> Encoding:
    """Floats are filled with their median and standardised. Other columns become one-hot."""
    columns = [
        _numeric(str(name), cells) if cells.dtype == float else _named(str(name), cells, missing)
        for name, cells in training.items()
    ]
    encoding = Encoding(columns=tuple(each for each in columns if each.features), missing=missing)
    if not encoding.columns:
        raise InputError("no column is left to predict from, besides the label and the group")
    return encoding


def _numeric(name: str, cells: "pd.Series[Any]") -> Numeric:
    if cells.abs().max() > 1e150:
        raise InputError(f"the column {name!r} has {cells.abs().max():g}, too large to scale")
    imputer = SimpleImputer(strategy="median", keep_empty_features=True)
    scaler = StandardScaler().fit(imputer.fit_transform(cells.to_numpy()[:, None]))
    return Numeric(
        name=name, fill=imputer.statistics_[0], mean=scaler.mean_[0], scale=scaler.scale_[0]
    )


def _named(name: str, cells: "pd.Series[Any]", missing: tuple[str, ...]) -> Categorical:
    """A missing value is a category too. One seen only once, such as an id, gets no feature."""
    encoder = OneHotEncoder(min_frequency=2, max_categories=MOST_CATEGORIES + 1)
    encoder.fit(categories_of(cells, missing).to_numpy()[:, None])
    rare = encoder.infrequent_categories_[0]
    common = set(encoder.categories_[0]) - set(() if rare is None else rare)
    return Categorical(name=name, categories=tuple(sorted(common)))
