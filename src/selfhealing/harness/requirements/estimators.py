"""scikit-learn estimators that train under requirements, on raw DataFrames."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d
from torch import Tensor

from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.requirements import Part, Task, squared_error
from selfhealing.harness.requirements.estimator_base import ConstrainedEstimator
from selfhealing.harness.requirements.labels_and_groups import (
    as_column,
    class_numbers,
    row_weights,
)
from selfhealing.harness.requirements.table_model import TableNetwork


def _part(targets: Tensor, weights: Tensor | None, previous: Tensor | None = None) -> Part:
    """A row of weight 0 is left out, as if it weren't there."""
    samples = Samples(torch.zeros(0), targets, torch.arange(len(targets)))
    part = Part(samples, weights=weights, previous=previous)
    return part if weights is None else part.take(weights > 0)


class ConstrainedClassifier(ClassifierMixin, ConstrainedEstimator):  # type: ignore[misc]
    """The classifier with the least loss that meets `requirements` on new rows.

    It takes strings, missing values, dates, sparse matrices and any labels. After `fit`,
    `result_.met` and `result_.verdict` say whether the requirements hold, and `fit` warns unless
    they do, or if the model is nearly constant.

    Args:
        requirements: Constraint plugins, such as `{"name": "demographic-parity", "level": 0.05}`.
        groups: A column of `X` by name or position, or several, whose combinations are the groups.
        estimator: A scikit-learn classifier or pipeline that gives scores. A copy is fitted, unless
            it is a `FrozenEstimator`, and its scores are corrected. By default the model is ours.
        group_is_feature: Whether the model sees those columns. If not, `predict` needs none.
        hidden: The width of each hidden layer. With none, the model is linear. Beside `estimator`,
            this is the model from which the correction guesses a row's group.
        confidence: With which all that is called met holds in the population. With None, all rows
            are trained on, to the levels as stated, and `met` speaks only of them.
        held_out: The share of rows on which to decide. `"auto"` is half, or less of a large table.
        exceptions: The share of new rows that may break a per-sample requirement.
        class_weight: `"balanced"`, or a mapping from class to its weight in the loss.
        trainer: A trainer's name, its table of options, or an instance.
        epochs: Passes over the training rows. Like the next two, it defaults to suit the table.
        batch_size: Rows per step.
        learning_rate: Adam's peak rate.
        random_state: Seeds the held-out rows, the first weights and the batches.
    """

    def __init__(
        self,
        requirements: Any = (),
        *,
        groups: Any = None,
        estimator: Any = None,
        group_is_feature: bool = False,
        hidden: Sequence[int] = (),
        confidence: float | None = 0.95,
        held_out: float | str | None = "auto",
        exceptions: float = 0.01,
        class_weight: Any = None,
        trainer: Any = "primal-dual",
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.requirements, self.groups, self.estimator = requirements, groups, estimator
        self.group_is_feature, self.hidden = group_is_feature, hidden
        self.confidence, self.held_out, self.exceptions = confidence, held_out, exceptions
        self.class_weight, self.trainer, self.random_state = class_weight, trainer, random_state
        self.epochs, self.batch_size, self.learning_rate = epochs, batch_size, learning_rate

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        sensitive_features: Any = None,
        previous: Any = None,
        ids: Any = None,
        within: Any = None,
        independent: bool = False,
    ) -> "ConstrainedClassifier":
        """Train, and decide on each requirement.

        Args:
            X: A DataFrame of raw columns, an array or a sparse matrix.
            y: Each row's class.
            sample_weight: Each row's weight in the loss. Requirements count every row once.
            sensitive_features: The group columns' values, if they aren't in `X`.
            previous: The previous model's class for each row, for `churn`.
            ids: Who each row is of. One id's rows stay on one side, and count once in the
                verdict. By default, copies of a row do.
            within: Each row's value of a column, inside each of which groups are compared.
            independent: Your word that no row repeats another, and that a frozen estimator saw
                none of them. It is needed where the rows can't show that.
        """
        return self._fit(
            X,
            y,
            independent,
            sample_weight=sample_weight,
            sensitive_features=sensitive_features,
            previous=previous,
            ids=ids,
            within=within,
        )

    def predict(self, X: Any) -> NDArray[Any]:
        chosen = self._scores(X).argmax(1).numpy()
        return np.asarray(self.classes_[chosen])

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Requirements bind `predict`, not these or another threshold on them."""
        return self._scores(X).softmax(1).numpy()

    def _task(self, y: Any, size: int, sample_weight: Any, previous: Any) -> Task:
        y = column_or_1d(y, warn=True)
        cells = as_column(y, "y", size)
        kinds = np.asarray(cells.unique())
        check_classification_targets(y if y.dtype.kind == "f" else kinds.repeat(2))
        self.classes_ = np.unique(kinds)
        names = tuple(map(str, self.classes_.tolist()))
        labels = class_numbers(cells, names, "y")
        if previous is not None:
            previous = class_numbers(as_column(previous, "previous", size), names, "previous")
        part = _part(labels, row_weights(sample_weight, self.class_weight, labels, names), previous)
        if len(part.labels.unique()) < 2:
            raise InputError("y has only one class: a classifier needs two or more")
        return Task(part, classes=names)

    def _network(self, task: Task, widths: list[int]) -> tuple[TableNetwork, tuple[Any, ...]]:
        outputs = len(task.classes) if len(task.classes) > 2 else 1
        return TableNetwork([*widths, outputs]), tuple(self.classes_.tolist())


class ConstrainedRegressor(RegressorMixin, ConstrainedEstimator):  # type: ignore[misc]
    """The model with the least squared error that meets `requirements` on new rows.

    Its arguments are those of `ConstrainedClassifier`, less `class_weight`. Levels are in the
    target's own units for `mean-disparity`, and in their square for `group-loss` and
    `loss-disparity`.
    """

    def __init__(
        self,
        requirements: Any = (),
        *,
        groups: Any = None,
        estimator: Any = None,
        group_is_feature: bool = False,
        hidden: Sequence[int] = (),
        confidence: float | None = 0.95,
        held_out: float | str | None = "auto",
        exceptions: float = 0.01,
        trainer: Any = "primal-dual",
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.requirements, self.groups, self.estimator = requirements, groups, estimator
        self.group_is_feature, self.hidden = group_is_feature, hidden
        self.confidence, self.held_out, self.exceptions = confidence, held_out, exceptions
        self.trainer, self.random_state = trainer, random_state
        self.epochs, self.batch_size, self.learning_rate = epochs, batch_size, learning_rate

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        sensitive_features: Any = None,
        ids: Any = None,
        within: Any = None,
        independent: bool = False,
    ) -> "ConstrainedRegressor":
        """Train, and decide on each requirement. See `ConstrainedClassifier.fit`."""
        return self._fit(
            X,
            y,
            independent,
            sample_weight=sample_weight,
            sensitive_features=sensitive_features,
            ids=ids,
            within=within,
        )

    def predict(self, X: Any) -> NDArray[np.float64]:
        return self._scores(X)[:, 0].numpy()

    def _task(self, y: Any, size: int, sample_weight: Any, previous: Any) -> Task:
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=float, input_name="y")
        targets = torch.tensor(as_column(y, "y", size).to_numpy())
        weights = row_weights(sample_weight, None, targets, ())
        return Task(_part(targets, weights), loss=squared_error)

    def _network(self, task: Task, widths: list[int]) -> tuple[TableNetwork, tuple[Any, ...]]:
        targets, weights = task.train.labels.numpy(), task.train.weights
        mean = np.average(targets, weights=weights)
        scale = np.average((targets - mean) ** 2, weights=weights) ** 0.5
        return TableNetwork([*widths, 1], float(mean), float(scale) or 1.0), ()
