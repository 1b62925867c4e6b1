"""Fitted estimators of scikit-learn, XGBoost and LightGBM, judged by their own `predict`."""

import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from selfhealing._models.outside import Outside, as_tensor
from selfhealing.api.errors import InputError


def library_of(estimator: Any) -> str:
    """The package whose `predict` it runs."""
    return str(getattr(type(estimator).predict, "__module__", "")).partition(".")[0]


def stages(estimator: Any) -> list[Any]:
    """The steps of a pipeline in order, however it is nested. A search stands for its best."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    if not isinstance(estimator, Pipeline):
        return [] if estimator in (None, "passthrough", "drop") else [estimator]
    return [each for _, step in estimator.steps for each in stages(step)]


def transformers(steps: list[Any]) -> Iterator[Any]:
    """`steps`, with each `ColumnTransformer` replaced by what it applies."""
    for step in steps:
        if isinstance(step, ColumnTransformer):
            used = [each for _, each, columns in step.transformers_ if np.size(columns)]
            yield from transformers([part for each in used for part in stages(each)])
        else:
            yield step


def classes_of(estimator: Any) -> list[Any] | None:
    """None for a regressor."""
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
    if library_of(estimator) == "xgboost":
        learner = json.loads(estimator.save_config())["learner"]
        objective, count = learner["objective"]["name"], learner["learner_model_param"]["num_class"]
    else:
        dumped = estimator.dump_model(1)
        objective, count = dumped.get("objective", ""), dumped["num_class"]
    return list(range(max(2, int(count)))) if objective.startswith(("binary", "multi")) else None


class Estimator(Outside):
    def __init__(self, estimator: Any, form: Callable[[Tensor], Any]) -> None:
        """`form` turns a tensor into the array or the DataFrame that `estimator` takes."""
        super().__init__()
        self.estimator, self.form, self.classes = estimator, form, classes_of(estimator)
        *self.steps, self.last = stages(estimator)
        self.described = type(self.last).__name__

    def features(self, inputs: Tensor) -> Any:
        """What the last step is given."""
        return self._transformed(self.form(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return as_tensor(self.scores(self.form(inputs)), inputs)

    def scores(self, batch: Any) -> Any:
        """A regressor's amounts, or scores in which the predicted class always leads."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*feature names")
            features, last = self._transformed(batch), self.last
            if self.classes is None:
                return np.asarray(self._predict(features), float)
            scores, count = self._confidence(features), len(self.classes)
            if type(last).__name__ == "Booster":
                return scores
            chosen = np.equal.outer(np.ravel(last.predict(features)), self.classes)
        if scores is None or scores.shape[1] != count:
            return chosen.astype(float)
        # A tuned threshold, or a tie, may have `predict` choose another than the first best.
        lead = np.nextafter(scores.max(1), np.inf)[:, None]
        return np.where(chosen & (chosen.argmax(1) != scores.argmax(1))[:, None], lead, scores)

    def _transformed(self, batch: Any) -> Any:
        for step in self.steps:
            batch = step.transform(batch) if hasattr(step, "transform") else batch
        return batch

    def _predict(self, features: Any, **options: bool) -> Any:
        if library_of(self.last) == "xgboost" and type(self.last).__name__ == "Booster":
            from xgboost import DMatrix

            features = DMatrix(features, enable_categorical=True)
        return self.last.predict(features, **options)

    def _confidence(self, features: Any) -> Any:
        """Scores from before any sigmoid or softmax, where the estimator has them."""
        raw = {"xgboost": "output_margin", "lightgbm": "raw_score"}.get(library_of(self.last))
        if raw:
            scores = self._predict(features, **{raw: True})
        elif hasattr(self.last, "decision_function") and (
            getattr(self.last, "decision_function_shape", "") != "ovo"
        ):
            scores = self.last.decision_function(features)
        elif hasattr(self.last, "predict_proba"):
            scores = self.last.predict_proba(features)
        else:
            return None
        scores = np.asarray(scores, float).reshape(len(scores), -1)
        return np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores
