"""A function or an estimator with its data, as a module with tensors.

Labels and a `target` are the estimator's own classes, or those that an ONNX file lists.

A DataFrame reaches an estimator as a DataFrame, and `result.adversarial` is one too. So it is with
a sparse matrix, of up to 134 million values, zeros included.

A column is categorical if it holds no numbers, if the pipeline encodes it, or if the trees split it
by category. With `"any"` it may take each category that the data, an encoder or the trees know.
XGBoost keeps no readable names that aren't ASCII, and none in models from before 3.1: there, give
the column the dtype that it had in training. A missing number stays missing. A pipeline that takes
a list of strings is attacked as a text model.

A function gets a batch in the form of the data, on its device, and returns a row of scores for each
sample. A single score is read as a probability if it stays from 0 to 1, and else as a logit.

Without a gradient, the cascade runs on slopes that are estimated from scores, for up to 256 groups
of values. That is exact for a linear model of that size. If random search then breaks more than a
few further samples, the result is untrusted. So it is if the input has more values, and any search
breaks more than a few.
"""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from selfhealing._internal.models.categories import known_categories, with_categories
from selfhealing._internal.models.estimators import Estimator
from selfhealing._internal.models.outside import Function, as_array, outside_of
from selfhealing._internal.models.prepared import preparation_of
from selfhealing._internal.tables.raw import RawTable
from selfhealing.api.errors import InputError
from selfhealing.api.table import ColumnThreat
from selfhealing.api.threat import Ball, over_sample
from selfhealing.harness.inputs.table_threats import UNIT, by_column, for_frame
from selfhealing.harness.inputs.texts import as_module
from selfhealing.harness.inputs.threats import each_threat, parse_threat

_MOST_DENSE = 2**27
"""The values of a sparse matrix, stored or not. In float64 they take 1 GiB."""


@dataclass(frozen=True)
class Arguments:
    """What `evaluate` was given, as far as it depends on the kind of model."""

    model: Any
    data: Any
    threat: Any
    bounds: Any
    target: Any
    classes: tuple[str, ...] = ()
    present: Callable[[Any], Any] | None = None
    """Turns a tensor of inputs back into the form of the data."""
    regresses: bool = False
    """Whether the model itself says that its outputs are amounts."""


def as_tensors(arguments: Arguments, amounts: bool) -> Arguments:
    """Make the model a module, and the data tensors. `amounts` says that the caller named those."""
    model, data = arguments.model, arguments.data
    paired = isinstance(data, tuple | list) and len(data) == 2
    inputs = data[0] if paired else None
    is_estimator = not callable(model)
    if isinstance(model, nn.Module):
        threat, bounds = for_frame(arguments.threat, arguments.bounds, data)
        return replace(_with_file_classes(arguments, paired), threat=threat, bounds=bounds)
    if is_estimator and not hasattr(model, "predict"):
        raise InputError(
            "the model must be a torch.nn.Module, a function, a fitted estimator or the path of "
            f"an ONNX or .pt2 file, not {type(model).__name__}"
        )
    if is_estimator:
        module: nn.Module = Estimator(model, as_array)
        arguments = _with_class_numbers(arguments, module, paired, amounts)  # type: ignore[arg-type]
    else:
        forms = (
            (as_array, torch.clone) if isinstance(inputs, np.ndarray) else (torch.clone, as_array)
        )
        module = Function(model, *forms).to(_device_of(inputs if paired else data))
    is_frame = isinstance(inputs, pd.DataFrame)
    # A Pipeline picks a DataFrame's columns by name, even if they hold texts.
    maybe_texts = not (is_estimator and is_frame) and not sparse.issparse(inputs)
    text_model = as_module(module.scores if is_estimator else model, data) if maybe_texts else None
    if isinstance(text_model, nn.Module):
        return replace(arguments, model=text_model)
    is_matrix = isinstance(inputs, np.ndarray | Tensor) and inputs.ndim == 2
    is_table = is_frame or sparse.issparse(inputs) or (is_matrix and is_estimator)
    if not is_table:
        return replace(arguments, model=module)
    table = _table_of(inputs, module if isinstance(module, Estimator) else None)
    module = Estimator(model, table) if is_estimator else Function(model, table, as_array)
    return _on_table(
        replace(arguments, model=module, data=(table.values, arguments.data[1])), table
    )


def _device_of(data: Any) -> torch.device:
    """Return the device of a tensor of inputs, or of the first input of a data set."""
    data = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        data = data[0] if isinstance(data, Sized) and len(data) else None
    while isinstance(data, tuple | list | Mapping) and data:
        data = next(iter(data.values() if isinstance(data, Mapping) else data))
    return data.device if isinstance(data, Tensor) else torch.device("cpu")


def _with_class_numbers(
    arguments: Arguments, model: Estimator, paired: bool, amounts: bool
) -> Arguments:
    """Number the labels by an estimator's classes. Refuse a tolerance that doesn't suit it."""
    classes = model.classes
    if classes is None:
        if not amounts and arguments.threat is not None:
            raise InputError(
                f"{model.described} is a regressor: give tolerance, the largest error that still "
                "counts as right"
            )
        return replace(arguments, regresses=True)
    if amounts:
        raise InputError(f"{model.described} is a classifier, and tolerance is for regressors")
    return _numbered(arguments, classes, "estimator", paired)


def _with_file_classes(arguments: Arguments, paired: bool) -> Arguments:
    """Number the labels by the classes that a file lists, unless the user has renamed those."""
    outside = outside_of(arguments.model)
    classes = outside.classes if outside else None
    if not classes or isinstance(arguments.data, str | PathLike):
        return arguments
    if preparation_of(arguments.model).labels != tuple(map(str, classes)):
        return arguments
    labels = np.asarray(_on_cpu(arguments.data[1]) if paired else [0])
    by_position = isinstance(classes[0], str) and labels.dtype.kind in "biuf"
    one_hot = labels.ndim == 2 and labels.shape[1] > 1
    return arguments if by_position or one_hot else _numbered(arguments, classes, "file", paired)


def _on_cpu(values: Any) -> Any:
    return values.cpu() if isinstance(values, Tensor) else values


def _numbered(arguments: Arguments, classes: list[Any], owner: str, paired: bool) -> Arguments:
    """Turn the labels and the target into positions among `classes`."""
    if not paired and classes != list(range(len(classes))):
        raise InputError(f"give the data as (inputs, labels), with the {owner}'s own classes")

    def numbered(values: Any, what: str) -> Any:
        values = np.asarray(_on_cpu(values), object)
        positions = pd.Index(classes, dtype=object).get_indexer(pd.Index(values.ravel()))
        if (positions < 0).any():
            unmatched = values.ravel()[positions < 0][0]
            listed = ", ".join(map(repr, classes[:12]))
            raise InputError(
                f"the {what} {unmatched!r} is none of the {owner}'s classes ({listed})"
            )
        return positions.reshape(values.shape)

    data, target = arguments.data, arguments.target
    if paired:
        data = (data[0], numbered(data[1], "label"))
    if target is not None:
        target = numbered(target, "target")
    return replace(arguments, data=data, target=target, classes=tuple(map(str, classes)))


class _SparseTable(RawTable):
    """A sparse matrix. It reaches the model as one, since XGBoost reads its zeros as missing."""

    def __init__(self, matrix: Any) -> None:
        values = matrix.shape[0] * matrix.shape[1]
        if values > _MOST_DENSE:
            raise InputError(
                f"a sparse matrix is attacked as a dense one, and this one would have {values:,} "
                f"values, where the limit is {_MOST_DENSE:,}: evaluate fewer rows at a time"
            )
        super().__init__(matrix.toarray(), {})
        self.kind = sparse.csr_matrix if sparse.isspmatrix(matrix) else sparse.csr_array

    def __call__(self, inputs: Tensor) -> Any:
        return self.kind(super().__call__(inputs))


def _table_of(inputs: Any, estimator: Estimator | None) -> RawTable:
    """Return the inputs as a table, with all the categories that `estimator` knows."""
    if sparse.issparse(inputs):
        if estimator:
            _check_stored_zeros(cast(Any, inputs).tocsr(), estimator)
        return _SparseTable(inputs)
    if estimator is None or not isinstance(inputs, pd.DataFrame) or not inputs.columns.is_unique:
        return RawTable(inputs, {})
    known = known_categories(estimator.estimator, inputs)
    return RawTable(with_categories(inputs, known), known)


def _check_stored_zeros(matrix: Any, estimator: Estimator) -> None:
    """Refuse a sparse matrix whose scores depend on which of its zeros it stores."""
    if matrix.data.all():
        return
    without_zeros = matrix.copy()
    without_zeros.eliminate_zeros()
    if not np.array_equal(estimator.scores(matrix), estimator.scores(without_zeros)):
        raise InputError(
            "the sparse matrix stores some zeros, which the model tells from the others: "
            "call its eliminate_zeros(), or give an array with NaN for what is missing"
        )


def _on_table(arguments: Arguments, table: RawTable) -> Arguments:
    """Fit the threat and the bounds to the table's columns, and to its marks of missing values."""

    def present(inputs: Tensor) -> Any:
        rows = table(inputs)
        if sparse.issparse(rows):
            return rows
        return rows.set_axis(table.index) if table.named else torch.from_numpy(rows)

    threat, bounds = arguments.threat, arguments.bounds
    if threat is not None and table.named:
        threat, bounds = by_column(threat, bounds, table.encoding)
    if table.gaps and (threat is not None or bounds is not UNIT):
        row = table.values[:1, : -len(table.gaps)]

        def padded(limits: Any, mark_limit: float) -> list[float]:
            return [*over_sample(limits, row, "a limit").tolist(), *[mark_limit] * len(table.gaps)]

        if threat is not None:
            threat = each_threat(partial(_sparing_gaps, padded), parse_threat(threat))
        if bounds is not None and not isinstance(bounds, Mapping):
            bounds = padded(bounds[0], 0), padded(bounds[1], 1)
    return replace(arguments, threat=threat, bounds=bounds, present=present)


def _sparing_gaps(padded: Callable[[Any, float], list[float]], threat: Any) -> Any:
    """Give the marks of missing values a budget of 0, so that what is missing stays missing."""
    if type(threat) is Ball and threat.norm.order:
        return Ball(norm=threat.norm, eps=padded(threat.eps, 0))
    if not isinstance(threat, ColumnThreat):
        raise InputError(
            "with missing values, give a budget in linf, l2 or l1, or limits by column"
        )
    return threat
