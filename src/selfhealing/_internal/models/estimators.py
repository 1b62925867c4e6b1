"""Fitted estimators of scikit-learn, XGBoost and LightGBM, judged by their own `predict`."""

import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import sklearn  # which loads each of its parts on first use, so a torch model needs none
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from selfhealing._internal.models.outside import Outside, as_tensor, with_lead
from selfhealing.api.errors import InputError

_DECISION_LEVELS = {
    **dict.fromkeys(("binary:logistic", "reg:logistic", "binary:hinge"), 0.0),
    **dict.fromkeys(("multi:softprob", "multi:softmax"), 0.0),
    **dict.fromkeys(("binary", "cross_entropy", "multiclass", "multiclassova"), 0.0),
    **dict.fromkeys(("binary:logitraw", "reg:squarederror", "regression"), 0.5),
}
"""The raw score at which the class changes, by objective. Both libraries' classifiers cut the
objective's output at 0.5, even if it is no probability."""


def library_of(estimator: Any) -> str:
    """Return the name of the package whose `predict` the estimator runs."""
    predict = getattr(type(estimator), "predict", None)
    return str(getattr(predict, "__module__", "")).partition(".")[0]


def stages(estimator: Any) -> list[Any]:
    """Return the steps of a pipeline in order, however it is nested.

    A search stands for its best estimator.
    """
    estimator = getattr(estimator, "best_estimator_", estimator)
    if not isinstance(estimator, sklearn.pipeline.Pipeline):
        return [] if estimator in (None, "passthrough", "drop") else [estimator]
    return [stage for _, step in estimator.steps for stage in stages(step)]


def transformers(steps: list[Any]) -> Iterator[Any]:
    """Yield `steps`, with each `ColumnTransformer` replaced by what it applies."""
    for step in steps:
        if isinstance(step, sklearn.compose.ColumnTransformer):
            used = [
                transformer for _, transformer, columns in step.transformers_ if np.size(columns)
            ]
            yield from transformers([part for transformer in used for part in stages(transformer)])
        else:
            yield step


def booster_of(estimator: Any) -> Any:
    """Return the fitted `Booster` of XGBoost or LightGBM that `estimator` is or holds, or None."""
    if library_of(estimator) not in ("xgboost", "lightgbm"):
        return None
    if type(estimator).__name__ == "Booster":
        return estimator
    try:
        return estimator.get_booster() if library_of(estimator) == "xgboost" else estimator.booster_
    except NotFittedError:
        return None


def decision_level(classifier: Any) -> float | None:
    """Return the raw score above which `predict` gives the second class, or None if it's unknown.

    It is 0 wherever the highest score wins.
    """
    booster = booster_of(classifier)
    if booster is None or booster is classifier:
        return 0.0
    objective, _ = _objective(booster)
    return _DECISION_LEVELS.get(objective.partition(" ")[0])


def _objective(booster: Any) -> tuple[str, int]:
    """Return the name of a booster's objective, and its number of classes."""
    if library_of(booster) == "xgboost":
        learner = json.loads(booster.save_config())["learner"]
        return learner["objective"]["name"], int(learner["learner_model_param"]["num_class"])
    dumped = booster.dump_model(1)
    return dumped.get("objective", ""), dumped["num_class"]


def classes_of(estimator: Any) -> list[Any] | None:
    """Return a classifier's classes, or None for a regressor. Refuse one that isn't fitted."""
    if type(estimator).__name__ != "Booster":
        try:
            if hasattr(estimator, "fit") and hasattr(estimator, "get_params"):
                check_is_fitted(estimator)
        except NotFittedError:
            raise InputError(f"this {type(estimator).__name__} isn't fitted") from None
        classes = getattr(estimator, "classes_", None)
        if isinstance(classes, list) and np.ndim(classes[0]):
            raise InputError("an estimator with several outputs of classes needs a function")
        return None if classes is None else np.asarray(classes).tolist()
    objective, count = _objective(estimator)
    return list(range(max(2, count))) if objective.startswith(("binary", "multi")) else None


class Estimator(Outside):
    """A fitted estimator or pipeline, as a module that returns scores."""

    def __init__(self, estimator: Any, form: Callable[[Tensor], Any]) -> None:
        """Wrap `estimator`. `form` turns a tensor into the array or DataFrame that it takes."""
        super().__init__()
        self.estimator, self.form, self.classes = estimator, form, classes_of(estimator)
        *self.steps, self.last = stages(estimator)
        self.described = type(self.last).__name__
        self.level = decision_level(self.last) if self.classes else 0.0

    def features(self, inputs: Tensor) -> Any:
        """Return the features that the last step is given."""
        return self._transformed(self.form(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return as_tensor(self.scores(self.form(inputs)), inputs)

    def scores(self, batch: Any) -> Any:
        """Return a regressor's amounts, or scores in which the predicted class always leads."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*feature names")
            features, last = self._transformed(batch), self.last
            if self.classes is None:
                return np.asarray(self._predict(features), float)
            scores, class_count = self._raw_scores(features), len(self.classes)
            if type(last).__name__ == "Booster":
                return scores
            predicted = np.equal.outer(np.ravel(last.predict(features)), self.classes)
        if scores is None or scores.shape[1] != class_count:
            return predicted.astype(float)
        return with_lead(scores, predicted.argmax(1))

    def _transformed(self, batch: Any) -> Any:
        for step in self.steps:
            batch = step.transform(batch) if hasattr(step, "transform") else batch
        return batch

    def _predict(self, features: Any, **options: bool) -> Any:
        if library_of(self.last) == "xgboost" and type(self.last).__name__ == "Booster":
            from xgboost import DMatrix

            features = DMatrix(features, enable_categorical=True)
        return self.last.predict(features, **options)

    def _raw_scores(self, features: Any) -> Any:
        """Return the scores from before any sigmoid or softmax, where the estimator has them."""
        raw_option = {"xgboost": "output_margin", "lightgbm": "raw_score"}.get(
            library_of(self.last)
        )
        if raw_option:
            scores = self._predict(features, **{raw_option: True})
        elif hasattr(self.last, "decision_function") and (
            getattr(self.last, "decision_function_shape", "") != "ovo"
        ):
            scores = self.last.decision_function(features)
        elif hasattr(self.last, "predict_proba"):
            scores = self.last.predict_proba(features)
        else:
            return None
        scores = np.asarray(scores, float).reshape(len(scores), -1)
        if scores.shape[1] > 1:
            return scores
        return np.hstack([np.full_like(scores, self.level or 0), scores])
