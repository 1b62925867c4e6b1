"""What the two scikit-learn estimators share: fitting on raw rows, and their file."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from pydantic import PositiveInt
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from selfhealing._registry.constraints import constraints_of
from selfhealing._registry.lookup import describe
from selfhealing._tables.copies import as_few_columns
from selfhealing._torch.state import seeded
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.options import parse
from selfhealing.api.requirements import Part, Task
from selfhealing.harness.core.storage import Record
from selfhealing.harness.kinds.requirements.features import (
    columns_at,
    encoded,
    group_positions,
    scaled,
    with_days,
)
from selfhealing.harness.kinds.requirements.fitting import fitted, trainer_of
from selfhealing.harness.kinds.requirements.held_out import (
    checked_share,
    copies_in,
    divided,
    people_of,
    share_to_decide,
)
from selfhealing.harness.kinds.requirements.labels_and_groups import (
    check_order,
    from_other_frame,
    group_numbers,
)
from selfhealing.harness.kinds.requirements.result import Trained
from selfhealing.harness.kinds.requirements.table_defaults import table_defaults
from selfhealing.harness.kinds.requirements.table_model import TableModel, TableNetwork, table_notes
from selfhealing.harness.kinds.requirements.tasks import with_strata
from selfhealing.harness.verdicts.decisions import Guarantee

NOTE = "estimator"
_Self = TypeVar("_Self", bound="ConstrainedEstimator")


class _Settings(Guarantee):
    hidden: tuple[PositiveInt, ...]
    group_is_feature: bool


class ConstrainedEstimator(BaseEstimator):  # type: ignore[misc]
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _task(self, y: Any, size: int, sample_weight: Any, previous: Any) -> Task:
        """The targets and the weights of `size` rows, as a task that has no inputs yet."""
        raise NotImplementedError

    def _network(self, task: Task, widths: list[int]) -> tuple[TableNetwork, tuple[Any, ...]]:
        """An untrained network with these widths before its output, and the classes."""
        raise NotImplementedError

    def _fit(self: _Self, X: Any, y: Any, **columns: Any) -> _Self:
        how = parse(_Settings, {key: getattr(self, key) for key in _Settings.model_fields})
        if y is None:
            name = type(self).__name__
            raise InputError(f"{name} requires y to be passed, but the target y is None")
        check_order({"X": X, "y": y, **columns})
        X = self._rows(X, reset=True)
        positions = group_positions(self.groups, self._names)
        if how.group_is_feature and not positions:
            raise InputError("group_is_feature needs `groups`: the group's column in X")
        task = self._task(y, X.shape[0], columns["sample_weight"], columns.get("previous"))
        task = _grouped(task, X, positions, columns["sensitive_features"])
        seed = int(check_random_state(self.random_state).randint(2**31))
        with torch.inference_mode(False), torch.enable_grad(), seeded(seed):
            chosen = trainer_of(self.trainer, self.requirements, {})[1]
            task = with_strata(task, chosen, columns["within"], partial(self._column, X))
            task = self._divided(task, X, columns["ids"], bool(chosen and how.confidence))
            if len(task.train) < 2:
                raise InputError(f"training needs two or more rows, not {len(task.train)} sample")
            task, factors = _with_inputs(task, X, positions, how.group_is_feature)
            network, classes = self._network(task, [len(task.columns) or X.shape[1], *how.hidden])
            trainer = trainer_of(
                self.trainer, self.requirements, *self._options(task, bool(chosen))
            )[0]
            self.result_: Trained = fitted(trainer, network, task, chosen, how)()
        if factors is not None:  # from now on the network takes the matrix as it is
            network.get_parameter("layers.0.weight").data.mul_(factors)
        self.model_ = TableModel(network, task.encoding, classes)
        if not self.result_.met:
            warnings.warn(self.result_.verdict, stacklevel=3)
        return self

    def _column(self, X: Any, name: Any) -> Any:
        return columns_at(X, group_positions(name, self._names))

    def _divided(self, task: Task, X: Any, ids: Any, decides: bool) -> Task:
        rows = task.train.samples.ids
        auto = isinstance(self.held_out, str) and self.held_out == "auto"
        share = share_to_decide(len(rows)) * decides if auto else checked_share(self.held_out or 0)
        if not share:
            if ids is not None:
                raise InputError("`ids` say how to divide the rows, and none are held out")
            return task
        if ids is not None:
            return divided(task, share, people_of(ids, X.shape[0])[rows])
        table = pd.DataFrame(as_few_columns(X)) if sparse.issparse(X) else X
        copies = copies_in(task.train, inputs=table.iloc[rows.numpy()])
        return divided(task, share, copies, merge=decides)

    def _options(self, task: Task, bound: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """The trainer's options that the user gave, and our defaults for the others."""
        keys = ("epochs", "batch_size", "learning_rate")
        given = {key: getattr(self, key) for key in keys if getattr(self, key) is not None}
        own = self.trainer if isinstance(self.trainer, Mapping) else {}
        if "optimiser" in own or "local_steps" in own:
            return given, {}
        return given, table_defaults(task, linear=not self.hidden, bound=bound)

    @property
    def _names(self) -> list[str]:
        numbered = [f"x{at}" for at in range(self.n_features_in_)]
        return list(getattr(self, "feature_names_in_", numbered))

    def _rows(self, X: Any, reset: bool = False) -> Any:
        """A frame with the columns' names from `fit`, or a sparse matrix."""
        X = from_other_frame(X)
        if isinstance(X, list | tuple) and len(X) and isinstance(X[0], list | tuple | Mapping):
            X = pd.DataFrame(list(X))
        named = isinstance(X, pd.DataFrame) and all(isinstance(each, str) for each in X.columns)
        if named and not reset and hasattr(self, "feature_names_in_") and self.model_.encoding:
            return with_days(X)  # columns are found by name, so the groups' may be absent
        if isinstance(X, np.ndarray) and X.dtype.kind in "OU" and X.ndim == 2:
            X = pd.DataFrame(X) if any(isinstance(each, str) for each in X.flat) else X
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
            return with_days(X.set_axis(self._names, axis=1))
        X = validate_data(
            self, X, reset=reset, accept_sparse="csr", dtype=float, ensure_all_finite="allow-nan"
        )
        if isinstance(X, np.ndarray):
            return pd.DataFrame(X, columns=self._names)
        if reset or not self.model_.encoding:
            return sparse.csr_array(X)
        return pd.DataFrame(X.toarray(), columns=self._names)

    def _scores(self, X: Any) -> Tensor:
        check_is_fitted(self, "model_")
        return self.model_.scores(self._rows(X))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the weights, the encoding, the settings and the verdict as one safetensors file."""
        check_is_fitted(self, "model_")
        model, settings = self.model_, self.get_params()
        assert isinstance(model.network, TableNetwork)
        settings["requirements"] = list(map(_described, constraints_of(self.requirements)))
        if isinstance(weights := settings.get("class_weight"), dict):
            settings["class_weight"] = {str(name): each for name, each in weights.items()}
        own = {
            "settings": json.loads(json.dumps(settings, default=_plain)),
            "columns": [self.n_features_in_, self._names * hasattr(self, "feature_names_in_")],
            "result": self.result_.summary(),
        }
        notes = table_notes({"widths": model.network.widths}, model.encoding, model.classes)
        Record(model.network.state_dict(), {**notes, NOTE: own}).save(path, NOTE)

    @classmethod
    def load(cls: type[_Self], path: str | PathLike[str]) -> _Self:
        """Read what `save` wrote. Nothing is unpickled, and no code in the file runs."""
        record = Record.read(Path(path).expanduser())
        if (own := record.notes.get(NOTE)) is None or set(own["settings"]) != {*cls().get_params()}:
            raise InputError(f"{path} holds no {cls.__name__}: try sh.load_models")
        loaded = cls(**own["settings"])
        loaded.model_ = TableModel.of(record)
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


def _with_inputs(
    task: Task, X: Any, positions: list[int], seen: bool
) -> tuple[Task, Tensor | None]:
    """`task` with `X` as its inputs and, if that is sparse, the factors that scaled it."""
    training, factors = task.train.samples.ids, None
    if sparse.issparse(X):
        source, factors = scaled(X, training, [] if seen else positions)
    else:
        groups = list(X.columns[positions])
        used = X if seen else X.drop(columns=groups)
        source, encoding = encoded(used, training, task.train.weights, groups)
        task = replace(task, columns=encoding.features, encoding=encoding)

    def filled(part: Part) -> Part:
        return replace(part, samples=Samples(source, part.samples.labels, part.samples.ids))

    held_out = filled(task.held_out) if task.held_out else None
    return replace(task, train=filled(task.train), held_out=held_out), factors
