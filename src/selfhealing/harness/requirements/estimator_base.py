"""What the two scikit-learn estimators share: fitting on raw rows, and their file."""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from inspect import signature
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from pydantic import PositiveInt
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_random_state, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from selfhealing._internal.progress.display import track
from selfhealing._internal.registry.constraints import constraints_of
from selfhealing._internal.registry.lookup import describe
from selfhealing._internal.tables.copies import as_few_columns
from selfhealing._internal.torch.state import seeded
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.options import parse
from selfhealing.api.requirements import Task
from selfhealing.harness.core.storage import Record
from selfhealing.harness.requirements import corrected
from selfhealing.harness.requirements.corrected import CorrectedModel
from selfhealing.harness.requirements.correcting import (
    check_correctable,
    columns_read,
    honest_scores,
    membership_model,
    on_scores,
    refuse_seen_rows,
    sample_of,
    usual_chances,
)
from selfhealing.harness.requirements.features import (
    columns_at,
    group_positions,
    with_days,
    with_inputs,
)
from selfhealing.harness.requirements.fitting import (
    fitted,
    plain_trainer,
    requirements_on,
    trainer_of,
)
from selfhealing.harness.requirements.held_out import (
    by_id,
    checked_share,
    copies_in,
    divided,
    merged,
    people_of,
    share_to_decide,
)
from selfhealing.harness.requirements.independence import FITTED, doubted, with_doubts
from selfhealing.harness.requirements.labels_and_groups import (
    check_order,
    column_name,
    from_other_frame,
    group_numbers,
)
from selfhealing.harness.requirements.probes import Probes
from selfhealing.harness.requirements.result import Trained, assessed
from selfhealing.harness.requirements.scorer import (
    Form,
    Scorer,
    check_estimator_kind,
    has_frozen_part,
    is_frozen,
    labels_for,
)
from selfhealing.harness.requirements.table_defaults import table_defaults
from selfhealing.harness.requirements.table_model import TableModel, TableNetwork
from selfhealing.harness.requirements.tasks import with_strata
from selfhealing.harness.requirements.verdicts.decisions import Guarantee

NOTE = "estimator"
_TRAINING = ("epochs", "batch_size", "learning_rate")
_Self = TypeVar("_Self", bound="ConstrainedEstimator")


class _Settings(Guarantee):
    hidden: tuple[PositiveInt, ...]
    group_is_feature: bool


class ConstrainedEstimator(BaseEstimator):  # type: ignore[misc]
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        if isinstance(self.estimator, BaseEstimator):
            own = get_tags(self.estimator).input_tags
            tags.input_tags.allow_nan, tags.input_tags.sparse = own.allow_nan, own.sparse
        return tags

    def _task(self, y: Any, size: int, sample_weight: Any, previous: Any) -> Task:
        """The targets and the weights of `size` rows, as a task that has no inputs yet."""
        raise NotImplementedError

    def _network(self, task: Task, widths: list[int]) -> tuple[TableNetwork, tuple[Any, ...]]:
        """An untrained network with these widths before its output, and the classes."""
        raise NotImplementedError

    def _fit(self: _Self, X: Any, y: Any, independent: bool, **columns: Any) -> _Self:
        with self._prepared(X, y, independent, columns) as finish:
            finish(self)
        if not self.result_.met or self.result_.nearly_constant:
            warnings.warn(self.result_.verdict, stacklevel=3)
        return self

    def fit_each(
        self: _Self, choices: Sequence[Any], X: Any, y: Any, **options: Any
    ) -> list[_Self]:
        """Return a copy that is fitted under each of `choices`, which differ only in their levels.

        `sh.price_curve` calls it, and shares out the risk.
        """
        known = [name for name in signature(self.fit).parameters if name not in ("X", "y")]
        for name in options.keys() - known:
            raise unknown("argument of fit", name, known)
        columns = {**dict.fromkeys(known), **options}
        with self._prepared(X, y, bool(columns.pop("independent")), columns) as finish:
            fits = [copy(self).set_params(requirements=choice) for choice in choices]
            for fit in track(fits, "Fitting each level"):
                finish(fit)
        return fits

    @contextmanager
    def _prepared(
        self: _Self, X: Any, y: Any, independent: bool, columns: Mapping[str, Any]
    ) -> Iterator[Callable[[_Self], None]]:
        """Do the work that doesn't depend on the levels, and give a function for the rest."""
        how = parse(_Settings, {key: getattr(self, key) for key in _Settings.model_fields})
        if y is None:
            name = type(self).__name__
            raise InputError(f"{name} requires y to be passed, but the target y is None")
        check_order({"X": X, "y": y, **columns})
        form = self._form(X := from_other_frame(X))
        X = self._rows(X, reset=True)
        positions = group_positions(self.groups, self._names)
        if how.group_is_feature and not positions:
            raise InputError("group_is_feature needs `groups`: the group's column in X")
        task = self._task(y, X.shape[0], columns["sample_weight"], columns.get("previous"))
        task = _grouped(task, X, positions, columns["sensitive_features"])
        task = replace(task, outcome=column_name(y))
        seed = int(check_random_state(self.random_state).randint(2**31))
        with torch.inference_mode(False), torch.enable_grad(), seeded(seed):
            chosen = self._constraints
            task = with_strata(task, chosen, columns["within"], partial(self._column, X))
            task, people = self._divided(task, X, columns["ids"], independent, chosen, how)
            if len(task.train) < 2:
                raise InputError(f"training needs two or more rows, not {len(task.train)} sample")
            once = (
                merged(task, people)
                if task.held_out and chosen and columns["ids"] is None
                else task
            )
            if self.estimator is None:
                yield lambda fit: fit._fit_own(once, X, people, positions, how)
            else:
                check_correctable(chosen)
                scorer = self._scorer(X, form, [] if how.group_is_feature else positions, task)
                scorer, scores = honest_scores(scorer, X, task, people, bool(chosen))
                if chosen and how.confidence and is_frozen(self.estimator):
                    refuse_seen_rows(scores, X, task, people)
                fitted_before = has_frozen_part(self.estimator) and not independent
                if chosen and how.confidence and fitted_before:
                    once = doubted(once, FITTED)
                yield lambda fit: fit._fit_correction(
                    scorer, scores, once, X, people, positions, how
                )

    @property
    def _constraints(self) -> Sequence[Any]:
        return trainer_of(self.trainer, self.requirements, {})[1]

    def _fit_own(
        self,
        task: Task,
        X: Any,
        people: Tensor,
        positions: list[int],
        how: _Settings,
    ) -> None:
        chosen = self._constraints
        task, factors = with_inputs(task, X, people, positions, how.group_is_feature)
        network, classes = self._network(task, [len(task.columns) or X.shape[1], *how.hidden])
        trainer = self._trainer(task, bool(chosen), not how.hidden)
        plain = plain_trainer(trainer, network, task)
        self.result_: Trained = fitted(trainer, network, task, chosen, how, plain)()
        self.model_: TableModel | CorrectedModel
        self.model_ = TableModel(network.taking_unscaled(factors), task.encoding, classes)

    def _fit_correction(
        self,
        scorer: Scorer,
        scores: Tensor,
        task: Task,
        X: Any,
        people: Tensor,
        positions: list[int],
        how: _Settings,
    ) -> None:
        chosen = self._constraints
        sample = sample_of(X, task, people)
        ignored, membership = scorer.ignored(sample), None
        if chosen:
            read, positions = columns_read(
                X, {*scorer.columns} - {*ignored}, positions, task.within
            )
            membership = membership_model(
                task, read, people, positions, how.group_is_feature, how.hidden
            )
        if membership is None and how.hidden:
            raise InputError(
                "beside `estimator`, `hidden` shapes the model of the groups: none is needed"
            )
        blank, classes = self._network(task, [1])
        probes, usual = Probes.like(sample, scorer, ignored), usual_chances(membership, X, task)
        model = CorrectedModel(scorer, membership, blank, classes, probes, usual)
        model, task = on_scores(model, scores, X, task)
        if chosen:
            trainer, free = self._trainer(task, True, linear=True), deepcopy(model.network)
            self.result_ = fitted(trainer, model.network, task, chosen, how, lambda: free)()
        elif any(getattr(self, key) is not None for key in _TRAINING):
            raise InputError(
                "without requirements nothing is trained: leave out epochs and the like"
            )
        else:
            self.result_ = assessed(
                model.network, task, requirements_on(task, (), how), task.train, how
            )
        self.model_, self.estimator_ = model, scorer.estimator

    def _scorer(self, X: Any, form: Form, unseen: list[int], task: Task) -> Scorer:
        check_estimator_kind(self.estimator, bool(task.classes))
        names = [name for at, name in enumerate(self._names) if at not in unseen]
        classes = labels_for(self.estimator, self.classes_.tolist()) if task.classes else []
        scorer = Scorer(self.estimator, form, unseen if form == "sparse" else names, classes)
        frozen = isinstance(self.estimator, FrozenEstimator)
        return scorer.as_given(len(names), task.classes) if frozen else scorer

    def _form(self, X: Any) -> Form:
        """How the estimator is to get its rows."""
        if sparse.issparse(X):
            return "sparse"
        listed = isinstance(X, list | tuple) or getattr(X, "ndim", 2) == 1
        first = next(iter(X), None) if listed else None
        if self.estimator is not None and isinstance(first, str):
            return "texts"
        named = isinstance(X, pd.DataFrame) and all(isinstance(each, str) for each in X.columns)
        return "frame" if named or isinstance(first, Mapping) else "array"

    def _column(self, X: Any, name: Any) -> Any:
        return columns_at(X, group_positions(name, self._names))

    def _divided(
        self, task: Task, X: Any, ids: Any, independent: bool, chosen: Sequence[Any], how: _Settings
    ) -> tuple[Task, Tensor]:
        """`task` with its held-out rows, and who each row of `X` is of."""
        rows, decides = task.train.samples.ids, bool(chosen and how.confidence)
        auto = isinstance(self.held_out, str) and self.held_out == "auto"
        share = share_to_decide(len(rows)) * decides if auto else checked_share(self.held_out or 0)
        if ids is not None and not share and not (chosen and self.estimator is not None):
            raise InputError("`ids` say how to divide the rows, and none are held out")
        table = (pd.DataFrame(as_few_columns(X)) if sparse.issparse(X) else X).iloc[rows.numpy()]
        if ids is not None:
            people = people_of(ids, X.shape[0])
        else:
            people = by_id(copies_in(task.train, inputs=table), rows)
        if decides and share:
            task = with_doubts(task, None if ids is None else people[rows], independent, table)
        return divided(task, share, people[rows]) if share else task, people

    def _trainer(self, task: Task, bound: bool, linear: bool) -> Any:
        """With the options that the user gave, and our defaults for the others."""
        given = {key: getattr(self, key) for key in _TRAINING if getattr(self, key) is not None}
        own = self.trainer if isinstance(self.trainer, Mapping) else {}
        plain = "optimiser" not in own and "local_steps" not in own
        defaults = table_defaults(task, linear, bound) if plain else {}
        return trainer_of(self.trainer, self.requirements, given, defaults)[0]

    @property
    def _names(self) -> list[str]:
        numbered = [f"x{at}" for at in range(self.n_features_in_)]
        return list(getattr(self, "feature_names_in_", numbered))

    def _rows(self, X: Any, reset: bool = False) -> Any:
        """A frame with the columns' names from `fit`, or a sparse matrix."""
        if self._form(X := from_other_frame(X)) == "texts":
            X = pd.DataFrame(list(X))
        by_name = not reset and (isinstance(self.model_, CorrectedModel) or self.model_.encoding)
        if isinstance(X, list | tuple) and len(X) and isinstance(X[0], list | tuple | Mapping):
            X = pd.DataFrame(list(X))
        named = isinstance(X, pd.DataFrame) and all(isinstance(each, str) for each in X.columns)
        if named and by_name and hasattr(self, "feature_names_in_"):
            return X  # columns are found by name, so the groups' may be absent
        if isinstance(X, np.ndarray) and X.dtype.kind in "OU" and X.ndim == 2:
            X = pd.DataFrame(X) if any(isinstance(each, str) for each in X.flat) else X
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
            return X.set_axis(self._names, axis=1)
        X = validate_data(
            self, X, reset=reset, accept_sparse="csr", dtype=float, ensure_all_finite="allow-nan"
        )
        if isinstance(X, np.ndarray):
            return pd.DataFrame(X, columns=self._names)
        fitted_sparse = (
            not reset
            and isinstance(self.model_, CorrectedModel)
            and self.model_.scorer.form == "sparse"
        )
        if fitted_sparse or not by_name:
            return sparse.csr_array(X)
        return pd.DataFrame(X.toarray(), columns=self._names)

    def _scores(self, X: Any) -> Tensor:
        check_is_fitted(self, "model_")
        rows = self._rows(X)
        return self.model_.scores(with_days(rows) if isinstance(self.model_, TableModel) else rows)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the weights, the encoding, the settings and the verdict as one safetensors file.

        The file holds none of your rows. With an `estimator`, it holds the correction alone. Keep
        `estimator_` as you would any other.
        """
        check_is_fitted(self, "model_")
        record, settings = self.model_.record(), self.get_params(deep=False)
        del settings["estimator"]
        settings["requirements"] = list(map(_described, constraints_of(self.requirements)))
        if isinstance(weights := settings.get("class_weight"), dict):
            settings["class_weight"] = {str(name): each for name, each in weights.items()}
        own = {
            "settings": json.loads(json.dumps(settings, default=_plain)),
            "columns": [self.n_features_in_, self._names * hasattr(self, "feature_names_in_")],
            "result": self.result_.summary(),
        }
        Record(record.tensors, {**record.notes, NOTE: own}).save(path, NOTE)

    @classmethod
    def load(cls: type[_Self], path: str | PathLike[str], model: Any = None) -> _Self:
        """Read what `save` wrote. Nothing is unpickled, and no code in the file runs.

        A correction needs its fitted estimator as `model`, and refuses any other.
        """
        record = Record.read(Path(path).expanduser())
        if (own := record.notes.get(NOTE)) is None or {*own["settings"], "estimator"} != {
            *cls().get_params()
        }:
            raise InputError(f"{path} holds no {cls.__name__}: try sh.load_models")
        loaded = cls(**own["settings"])
        if corrected.NOTE in record.notes:
            loaded.model_, loaded.estimator_ = CorrectedModel.of(record, model), model
            loaded.estimator = (
                model if isinstance(model, FrozenEstimator) else FrozenEstimator(model)
            )
        elif model is None:
            loaded.model_ = TableModel.of(record)
        else:
            raise InputError(f"{path} holds its whole model: leave out `model`")
        loaded.result_ = Trained.of(loaded.model_.network, own["result"])
        loaded.n_features_in_, names = own["columns"]
        if names:
            loaded.feature_names_in_ = np.array(names, dtype=object)
        if loaded.model_.classes:
            loaded.classes_ = np.array(loaded.model_.classes)
        return loaded


def _described(constraint: Any) -> Any:
    """A constraint's table. One that holds a model, which JSON can't, keeps its class's name."""
    try:
        return describe("constraint", constraint)
    except ValueError:
        return type(constraint).__name__


def _plain(value: Any) -> Any:
    """A setting that JSON lacks. A random generator's state isn't kept."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return None if isinstance(value, np.random.RandomState) else describe("trainer", value)


def _grouped(task: Task, X: Any, positions: list[int], sensitive: Any) -> Task:
    if positions and sensitive is not None:
        raise InputError("give either `groups` or `sensitive_features`, not both")
    if positions:
        sensitive = columns_at(X, positions)
    if sensitive is None:
        return task
    groups, names = group_numbers(sensitive)
    if len(groups) != X.shape[0]:
        raise InputError(f"there are {X.shape[0]} rows but {len(groups)} groups")
    part = replace(task.train, groups=groups[task.train.samples.ids])
    return replace(task, train=part, groups=names)
