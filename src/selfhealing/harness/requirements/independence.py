"""Whether the rows that decide are new to the model, and independent of each other.

A confidence bound assumes both. Where the rows don't show it, and the user hasn't said so with
`independent=True`, the task gets a doubt, and its requirements are undecided at best. The guide to
requirements has a table of the cases.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor, nn

from selfhealing._internal.tables.copies import as_few_columns, originals, shows_copies
from selfhealing._internal.tables.synthetic import has_rounded_synthetic_rows, has_synthetic_rows
from selfhealing.api.errors import InputError
from selfhealing.api.measurement import measured
from selfhealing.api.requirements import Task, squared_error
from selfhealing.harness.requirements.held_out import inputs_of, whole_rows
from selfhealing.harness.requirements.labels_and_groups import as_frame

# Each doubt is a reason, and a sentence with its remedy.
SYNTHETIC = (
    "many rows were made from others, as by SMOTE",
    "Rows that were made from others can't show that anything is met: give the original rows, and "
    "balance the classes with `class_weight` or inside the estimator.",
)
APPENDED = (
    "the classes are balanced by a block of rows at the end, as an oversampler leaves them",
    "Oversampled rows can't show that anything is met: give the original rows or, if these are all "
    "real, set `independent`.",
)
ROUNDED = ("one class's rows look made from others, as by SMOTE, and then rounded", APPENDED[1])
COARSE = (
    "many rows are equal, and may be copies",
    "Nothing is met until the rows are known to be of different people: give ids or, if no row "
    "repeats another, set `independent`.",
)
FITTED = (
    "the model was fitted before, perhaps on these rows",
    "Nothing is met until the rows are known to be new to the model: if it was neither fitted nor "
    "tuned on any of them, set `independent`.",
)
_SHORTEST_BLOCK = 30
"""Of balanced classes in a random order, so long a run comes once in a billion tables."""
_FITTED_LOSS = 0.75
"""As a share of a constant's loss. Random first weights come nowhere near so low a one."""
_FEW_COPIES = 0.05
_ROWS_TRIED = 2000


def doubted(task: Task, doubt: tuple[str, str]) -> Task:
    """Keep `task` from being called met, with the reason and the remedy. A first doubt stands."""
    return task if task.doubt else replace(task, doubt=doubt[0], notes=(*task.notes, doubt[1]))


def with_doubts(
    task: Task, people: Tensor | None, independent: bool, inputs: pd.DataFrame | None = None
) -> Task:
    """Doubt `task` if its held-out rows, or all if it is yet to be divided, aren't independent.

    `people` numbers the rows by the user's ids, and `inputs` stands for the task's own.
    """
    parts = [part for part in (task.train, task.held_out) if part is not None]
    inputs = inputs_of(*parts) if inputs is None else inputs
    table, labels = whole_rows(inputs, *parts), torch.cat([part.labels for part in parts])
    by_class = labels.ndim == 1 and not labels.is_floating_point()
    classes = labels.numpy() if by_class else np.zeros(len(table))
    owners = originals(table) if people is None else people.numpy()
    tested = np.arange(len(table)) >= len(table) - len(parts[-1])
    numbers = _numbers(inputs)
    if has_synthetic_rows(numbers, classes, owners, tested):
        return doubted(task, SYNTHETIC)
    if independent:
        return task
    if has_rounded_synthetic_rows(numbers, classes, owners, tested):
        return doubted(task, ROUNDED)
    if task.held_out is None or task.encoding is not None:  # the rows are of one table
        order = torch.cat([part.samples.ids for part in parts]).argsort().numpy()
        if _balanced_by_a_block(classes[order], owners[order]):
            return doubted(task, APPENDED)
    return task if people is not None or shows_copies(table) else doubted(task, COARSE)


def with_audited_copies(
    task: Task, predictions: "pd.Series[Any]", others: Mapping[str, Any]
) -> tuple[Task, Tensor | None]:
    """Number an audit's rows so that a few copies share a number, or else doubt `task`.

    Many equal rows aren't merged: a tree gives one score to many people, and to count those once
    would change every rate. `others` has the audit's further columns by argument. Row numbers don't
    count, since they differ for copies too.
    """
    columns = [predictions]
    columns += [] if task.train.strata is None else [pd.Series(task.train.strata.numpy())]
    for name, given in others.items():
        if given is None:
            continue
        wide = sparse.issparse(given) or getattr(given, "ndim", 0) > 2
        frame = as_frame(_flattened(given) if wide else given, name)
        if len(frame) != len(predictions):
            rows = f"each of {len(predictions):,} rows"
            raise InputError(f"{name} must have one value for {rows}, not shape {frame.shape}")
        columns += [cells for _, cells in frame.items() if not _are_row_numbers(cells)]
    table = whole_rows(pd.concat(columns, axis=1, ignore_index=True), task.train)
    people = originals(table)
    if len(np.unique(people)) >= (1 - _FEW_COPIES) * len(people) and shows_copies(table):
        return task, torch.tensor(people)
    return doubted(task, COARSE), None


def _flattened(given: Any) -> NDArray[np.float64]:
    matrix = given if sparse.issparse(given) else np.asarray(given).reshape(len(given), -1)
    return as_few_columns(matrix)


def _are_row_numbers(cells: "pd.Series[Any]") -> bool:
    if not cells.is_unique:
        return False
    return bool((pd.to_numeric(cells, errors="coerce") % 1 == 0).all())


def is_trained(model: nn.Module, task: Task) -> bool:
    """Say whether `model` already predicts the targets, and could remember rows through training.

    A linear model can't: its loss is convex, so training forgets where it started.
    """
    matrices = sum(weights.ndim > 1 for weights in model.parameters())
    if matrices < 2 or task.loss not in (None, squared_error) or task.train.labels.ndim != 1:
        return False
    part = task.train.take(torch.arange(0, len(task.train), 1 + len(task.train) // _ROWS_TRIED))
    if task.loss is None:
        constant = float(torch.special.entr(part.labels.bincount() / len(part)).sum())
    else:
        constant = task.target_variance
    return float(measured(model, task, part, ()).losses.mean()) < _FITTED_LOSS * constant


def _numbers(inputs: pd.DataFrame) -> NDArray[np.float64]:
    numbers = inputs.select_dtypes("number", exclude="timedelta")
    values = np.nan_to_num(numbers.to_numpy(np.float64, na_value=np.nan), posinf=0, neginf=0)
    return as_few_columns(values) if values.shape[1] else values


def _balanced_by_a_block(classes: NDArray[Any], owners: NDArray[Any]) -> bool:
    """Say whether new rows of one class, at the end, bring it to just the size of the largest."""
    last = classes == classes[-1]
    if last.all() or last.sum() != np.unique(classes[~last], return_counts=True)[1].max():
        return False
    start = int(np.flatnonzero(~last)[-1]) + 1
    new = np.setdiff1d(owners[start:], owners[:start])
    # A table that is merely sorted by class has none of the last one before its block.
    return len(new) >= _SHORTEST_BLOCK and bool(last[:start].any())
