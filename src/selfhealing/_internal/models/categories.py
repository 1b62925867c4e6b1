"""The categories that a fitted estimator knows, which the test rows may not all show."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import sklearn  # which loads each of its parts on first use, so a torch model needs none

from selfhealing._internal.models.estimators import booster_of, library_of, stages
from selfhealing.api.errors import InputError

_ESTIMATOR_METHODS = ("transform", "predict", "predict_proba")
"""An object whose class has one of these is taken for an estimator."""


class _Seen(NamedTuple):
    """The categories of one feature, as some part of an estimator was fitted on them."""

    feature: str
    categories: Sequence[Any]
    raw: bool
    """Whether the feature holds the cells of the user's column, and not what a step made of it."""


def known_categories(estimator: Any, frame: pd.DataFrame) -> dict[Any, list[Any]]:
    """Return the categories by column of `frame`, from encoders and from trees' own splits."""
    columns = {_plain_name(name): name for name in frame.columns}
    numeric = {key for key, name in columns.items() if pd.api.types.is_numeric_dtype(frame[name])}
    cells = {key: frame[name] for key, name in columns.items()}
    known: dict[Any, list[Any]] = {}
    for feature, categories, raw in _seen_by(estimator, None, True, cells):
        key = _column_of(feature, columns)
        # Numbers that a step has changed, as by binning, are categories of the feature only.
        if key is not None and (raw or key not in numeric):
            known.setdefault(columns[key], list(categories))
    return known


def with_categories(frame: pd.DataFrame, known: Mapping[Any, Sequence[Any]]) -> pd.DataFrame:
    """Return `frame` with the `known` categories added to the type of each categorical column."""
    frame = frame.copy(deep=False)
    for name, categories in known.items():
        if frame[name].dtype == "category":
            present = frame[name].cat.categories
            added = [
                category
                for category in categories
                if pd.notna(category) and category not in present
            ]
            if added:
                frame[name] = frame[name].cat.add_categories(added)
    return frame


def xgboost_categories(booster: Any) -> list[list[Any] | None]:
    """Return each feature's categories in the order of their codes, or None if they aren't stored.

    XGBoost stores them from 3.1 on. It cuts names that aren't ASCII in the wrong places, so those
    can't be read back.
    """
    if "c" not in (booster.feature_types or ()):
        return [None] * booster.num_features()
    features: list[list[Any] | None] = []
    for entry in _stored_categories(booster):
        values, offsets = entry["values"], entry.get("offsets")
        if not values or (offsets and not all(0 <= code < 128 for code in values)):
            features.append(None)
        elif offsets:
            text = bytes(values).decode()
            features.append([text[start:end] for start, end in pairwise(offsets)])
        else:
            features.append(values)
    return features


def _xgboost_model(booster: Any) -> dict[str, Any]:
    """Return the part of a booster's JSON that holds its trees."""
    dumped = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    return dict(dumped.get("gbtree", dumped)["model"])


def _stored_categories(booster: Any) -> list[dict[str, Any]]:
    """Return each feature's `values`. For names they are bytes, with the `offsets` between them."""
    stored = _xgboost_model(booster).get("cats", {}).get("enc")
    return list(stored or [{"values": []}] * booster.num_features())


def _plain_name(name: Any) -> str:
    """Return the name as LightGBM writes it, with an underscore for each space."""
    return re.sub(r"\s", "_", str(name))


def _column_of(feature: Any, columns: Mapping[str, Any]) -> str | None:
    """Return the key in `columns` that a feature's name stands for, if there is one.

    A `ColumnTransformer` puts the name of its part and two underscores before a column's.
    """
    name = _plain_name(feature)
    without_prefix = name.partition("__")[2]
    return next((key for key in (name, without_prefix) if key in columns), None)


def _seen_by(part: Any, names: Any, raw: bool, cells: Mapping[str, Any]) -> Iterator[_Seen]:
    """Yield the categories that `part`, or any estimator inside it, was fitted on.

    `names` are those of the features that reach `part`, for one that doesn't record them.
    """
    if isinstance(part, sklearn.pipeline.Pipeline):
        names = getattr(part, "feature_names_in_", names)
        for step in stages(part):
            yield from _seen_by(step, names, raw, cells)
            if not isinstance(step, sklearn.impute.SimpleImputer):
                names, raw = None, False
    elif (booster := booster_of(part)) is not None:
        read = _seen_by_xgboost if library_of(part) == "xgboost" else _seen_by_lightgbm
        yield from (_Seen(name, categories, raw) for name, categories in read(booster, cells))
    elif isinstance(categories := getattr(part, "categories_", None), list):
        names = getattr(part, "feature_names_in_", names)
        if names is not None and len(names) == len(categories):
            yield from (_Seen(*pair, raw) for pair in zip(names, categories, strict=True))
    else:
        for inner in _estimators_in(list(getattr(part, "__dict__", {}).values())):
            yield from _seen_by(inner, None, raw, cells)


def _estimators_in(value: Any) -> Iterator[Any]:
    """Yield the estimators that a wrapper holds, such as a calibrator's or a vote's."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _estimators_in(item)
    elif not isinstance(value, type | pd.DataFrame | pd.Series) and any(
        hasattr(type(value), method) for method in _ESTIMATOR_METHODS
    ):
        yield value


def _seen_by_lightgbm(booster: Any, cells: Mapping[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Yield the name and the categories of each categorical feature of a LightGBM booster.

    It stores the names of pandas' categories in the columns' order, and codes by feature.
    """
    dumped = booster.dump_model(1)
    columns = {name: cells.get(_column_of(name, cells) or "") for name in dumped["feature_names"]}
    named = [
        name
        for name, column in columns.items()
        if column is not None and not pd.api.types.is_numeric_dtype(column)
    ]
    if len(named) == len(booster.pandas_categorical or ()):
        yield from zip(named, booster.pandas_categorical or (), strict=True)
    for name, info in dumped["feature_infos"].items():
        if name not in named and info["values"]:
            yield name, sorted(code for code in info["values"] if code >= 0)


def _seen_by_xgboost(booster: Any, cells: Mapping[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Yield the name and the categories of each categorical feature of an XGBoost booster.

    Where the categories aren't stored, the highest code in a split shows how many there are at
    least.
    """
    if not booster.feature_names or "c" not in (booster.feature_types or ()):
        return
    counts = np.array([len(entry.get("offsets", ())[1:]) for entry in _stored_categories(booster)])
    for tree in _xgboost_model(booster).get("trees", ()):
        features = np.array(tree["split_indices"])[np.array(tree["categories_nodes"], int)]
        codes = np.array(tree["categories"], int)
        np.maximum.at(counts, features.repeat(tree["categories_sizes"]), codes + 1)
    stored = xgboost_categories(booster)
    for name, categories, count in zip(booster.feature_names, stored, counts, strict=True):
        column = cells.get(_column_of(name, cells) or "")
        if categories is not None:
            yield name, categories
        elif column is None or not count:
            continue
        elif pd.api.types.is_numeric_dtype(column):
            yield name, list(range(count))
        elif column.dtype == "category" and len(column.cat.categories) < count:
            raise InputError(
                f"the model knows at least {count} categories of {column.name!r} by their codes "
                f"alone, and the column has {len(column.cat.categories)}: give it the dtype that "
                "it had in training"
            )
