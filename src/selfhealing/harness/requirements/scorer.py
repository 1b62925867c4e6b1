"""A user's scikit-learn estimator, as a source of scores."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter
from torch import Tensor

from selfhealing._internal.tables.encoding import find_column
from selfhealing.api.errors import InputError, brief
from selfhealing.api.requirements import Part
from selfhealing.harness.requirements.held_out import one_each
from selfhealing.harness.requirements.labels_and_groups import class_numbers

Form = Literal["frame", "array", "sparse", "texts"]
_FOLDS = 3
_LEAST_CHANCE = 1e-6
"""Trees give probabilities of exactly 0, whose logarithm must be finite."""
_ROWS_TRIED, _MOST_NUMBERS_TRIED = 256, 200
"""To see which columns are ignored. Each costs a prediction, so in a wider table numbers are taken
to be read."""


def is_frozen(estimator: Any) -> bool:
    last = estimator[-1] if isinstance(estimator, Pipeline) else estimator
    return isinstance(last, FrozenEstimator)


def has_frozen_part(estimator: Any) -> bool:
    """Say whether it, or a step or an estimator inside it, was fitted before."""
    parts = [estimator, *estimator.get_params().values()]
    return any(isinstance(part, FrozenEstimator) for part in parts)


def check_estimator_kind(estimator: Any, classifies: bool) -> None:
    kind, test = ("classifier", is_classifier) if classifies else ("regressor", is_regressor)
    if (
        isinstance(estimator, type)
        or not hasattr(estimator, "__sklearn_tags__")
        or not test(estimator)
    ):
        raise InputError(f"the estimator must be a scikit-learn {kind}, not {estimator!r:.60}")
    if classifies and not any(
        hasattr(estimator, m) for m in ("predict_proba", "decision_function")
    ):
        raise InputError(
            "the estimator gives no scores: it needs predict_proba or decision_function"
        )


@dataclass(frozen=True)
class Scorer:
    estimator: Any
    form: Form
    """In which the user gave `X`, and so in which the estimator gets it."""
    columns: list[Any]
    """Those that it sees: by name or, of a sparse matrix, those that it doesn't, by position."""
    classes: list[Any]
    """Its own label for each of the task's classes. Empty if it predicts amounts."""

    def inputs(self, rows: Any) -> Any:
        if self.form == "sparse":
            kept = np.setdiff1d(np.arange(rows.shape[1]), self.columns)
            return sparse.csr_matrix(rows)[:, kept]
        names = [c if c in rows.columns else find_column(c, rows.columns) for c in self.columns]
        frame = rows[names].set_axis(self.columns, axis=1)
        if self.form == "texts":
            return frame.iloc[:, 0].tolist()
        return frame if self.form == "frame" else frame.to_numpy()

    def scores(self, rows: Any) -> Tensor:
        """(rows, classes) logits, or (rows, 1) amounts."""
        inputs, model = self.inputs(rows), self.estimator
        if not self.classes:
            found = np.asarray(model.predict(inputs), float).reshape(rows.shape[0], 1)
        else:
            if hasattr(model, "predict_proba"):
                own = np.log(np.asarray(model.predict_proba(inputs), float).clip(_LEAST_CHANCE))
            else:
                own = np.asarray(model.decision_function(inputs), float)
                own = np.c_[0 * own, own] if own.ndim == 1 else own
            known = pd.Index(model.classes_).get_indexer(pd.Index(self.classes))
            found = np.where(
                known < 0, own.min(1, keepdims=True) + np.log(_LEAST_CHANCE), own[:, known]
            )
        if not np.isfinite(found).all():
            raise InputError("the estimator's scores hold NaN or infinity")
        return torch.tensor(found)

    def tried(self, rows: Any) -> Tensor | None:
        """Score rows that aren't the user's, or give None if the estimator refuses them."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self.scores(rows)
        except Exception:  # the user's own code may raise anything
            return None

    def ignored(self, rows: Any) -> list[str]:
        """Name the columns that it is given and doesn't read, such as those that a pipeline drops.

        Such a column can be overwritten with a word, and no score changes.
        """
        if self.form in ("sparse", "texts"):
            return []
        few = rows[self.columns].iloc[:_ROWS_TRIED]
        wide, scores = len(self.columns) > _MOST_NUMBERS_TRIED, self.scores(few)
        names = few.select_dtypes(exclude="number").columns if wide else few.columns
        changed = {name: self.tried(few.assign(**{name: "unread"})) for name in names}
        return [
            name
            for name, new in changed.items()
            if new is not None and new.allclose(scores, rtol=1e-9, atol=1e-12)
        ]

    def as_given(self, width: int, names: tuple[str, ...]) -> "Scorer":
        """For a frozen estimator: with its own labels for the classes, if it fits these rows."""
        own = getattr(self.estimator, "feature_names_in_", None)
        named = own is not None and self.form == "frame"
        lacking = [each for each in own if each not in self.columns] if named else []  # type: ignore[union-attr]
        if lacking or (not named and getattr(self.estimator, "n_features_in_", width) != width):
            what = f"the column {lacking[0]!r}" if lacking else "another number of columns"
            raise InputError(
                f"the estimator was fitted on {what}: if it needs the group, allow that with "
                "group_is_feature=True"
            )
        found = replace(self, columns=list(own)) if named else self  # type: ignore[arg-type]
        if not names:
            return found
        labels = np.asarray(self.estimator.classes_).tolist()
        if len(labels) != len(names):
            raise InputError(f"the estimator has {len(labels)} classes, and y has {len(names)}")
        numbers = class_numbers(pd.Series(labels), names, "the estimator")
        return replace(found, classes=[labels[at] for at in numbers.argsort()])

    def fitted(self, rows: Any, part: Part) -> "Scorer":
        """A copy of the estimator, fitted on `part` of the rows."""
        model, targets = clone(self.estimator), part.labels.numpy()
        weights = {} if part.weights is None else {_weight_name(model): part.weights.numpy()}
        targets = np.take(self.classes, targets) if self.classes else targets
        try:
            model.fit(self.inputs(rows_at(rows, part.samples.ids)), targets, **weights)
        except ValueError as error:
            seen = " (it sees no group column without group_is_feature)" * ("column" in str(error))
            raise InputError(f"the estimator can't be fitted: {brief(error)}{seen}") from error
        return replace(self, estimator=model)

    def cross_fitted(self, rows: Any, part: Part, people: Tensor) -> Tensor:
        """Each row's scores by a copy that saw neither it nor its person's other rows."""
        first = one_each(people).nonzero()[:, 0]
        first = first[torch.randperm(len(first))]
        first = first[part.labels[first].argsort(stable=True)]  # every fold gets every class
        folds = people.new_zeros(int(people.max()) + 1)
        folds[people[first]] = torch.arange(len(first)) % _FOLDS
        found = torch.zeros(len(part), len(self.classes) or 1, dtype=torch.float64)
        for fold in folds[people].unique():
            own = folds[people] == fold
            others = self.fitted(rows, part.take(~own))
            found[own] = others.scores(rows_at(rows, part.samples.ids[own]))
        return found


def labels_for(estimator: Any, classes: list[Any]) -> list[Any]:
    """Numbers from 0, which XGBoost insists on, unless the estimator's settings name classes."""
    settings = estimator.get_params().items()
    named = any(key.endswith("class_weight") and isinstance(v, Mapping) for key, v in settings)
    return classes if named else list(range(len(classes)))


def _weight_name(model: Any) -> str:
    if isinstance(model, Pipeline):
        return f"{model.steps[-1][0]}__{_weight_name(model[-1])}"
    if not has_fit_parameter(model, "sample_weight"):
        raise InputError(f"{type(model).__name__} takes no weights: leave them out, or freeze it")
    return "sample_weight"


def rows_at(rows: Any, places: Tensor) -> Any:
    return rows.iloc[places.numpy()] if isinstance(rows, pd.DataFrame) else rows[places.numpy()]
