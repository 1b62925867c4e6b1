"""The task that a model of tensors and its first batch show, where the user named none."""

import torch
from torch import Tensor, nn

from selfhealing._internal.models.scorer import Scorer, run_checked
from selfhealing._internal.registry.lookup import name_of
from selfhealing.api.errors import InputError
from selfhealing.api.fitting_data import FittingData
from selfhealing.api.labels import IGNORED
from selfhealing.api.scores import is_map, main_tensor
from selfhealing.api.task import PredictionTask
from selfhealing.api.tasks import Amounts, Classes, Masks
from selfhealing.api.tasks.classes import are_amounts
from selfhealing.api.tasks.masks import USUAL_IGNORE

_WITHIN_TOLERANCE, _ENOUGH_ERRORS = 0.9, 512
"""The default tolerance holds this share of the model's own errors, on that many samples."""


def task_to_heal(
    model: nn.Module, data: FittingData, named: PredictionTask | None
) -> PredictionTask:
    """Return the `named` task, or else the one that the data shows, with its defaults filled in."""
    task = named or _apparent_task(model, data)
    if type(named) in (Classes, Masks):
        _check_agrees(task, _apparent_task(model, data))
    if isinstance(task, Amounts) and task.tolerance is None and data.labelled:
        return task.model_copy(update={"tolerance": _usual_error(model, data)})
    if isinstance(task, Masks) and task.ignore_index is None:
        if data.example_labels is not None:
            task.labels_from(data.example_labels, data.example)  # refuses masks of 0 and 255 alone
        # The labels come batch by batch, so the model's classes decide whether 255 is one of them.
        is_a_class = Scorer.probe(model, data.example).classes > USUAL_IGNORE
        return task.model_copy(update={"ignore_index": -1 if is_a_class else USUAL_IGNORE})
    return task


def _apparent_task(model: nn.Module, data: FittingData) -> PredictionTask:
    labels, output = data.example_labels, run_checked(model, data.example[:2])
    if labels is None:
        return Masks() if is_map(output) else Classes()
    if _is_regression(labels, main_tensor(output)):
        return Amounts()
    return Masks() if labels.ndim > 2 else Classes()


def _check_agrees(named: PredictionTask, apparent: PredictionTask) -> None:
    if type(named) is type(apparent):
        return
    shown = f"the model and the data show {name_of('task', apparent)}"
    if isinstance(named, Masks) and named.ignore_index is not None:
        raise InputError(f"ignore_index is for masks, but {shown}")
    raise InputError(f"task is {name_of('task', named)!r}, but {shown}")


def _is_regression(labels: Tensor, output: Tensor | None) -> bool:
    """Return whether there is a label for each output, and the labels are no classes."""
    if output is None or output[0].numel() != labels[0].numel():
        return False
    if labels.ndim == 2 and (labels >= 0).all() and ((labels.sum(1) - 1).abs() < 1e-3).all():
        return False  # rows of probabilities are a classifier's soft labels
    beyond_zero_and_one = (labels > 1) | ((labels < 0) & (labels != IGNORED))
    are_counts = labels.ndim < 3 and bool(beyond_zero_and_one.any())
    return are_amounts(labels) or are_counts


def _usual_error(model: nn.Module, data: FittingData) -> float:
    """Return the error that the model stays within on most samples."""
    errors: list[Tensor] = []
    scorer = Amounts().scorer(model, data.example)
    for inputs, labels in data.batches():
        assert labels is not None
        amounts = labels.reshape(len(labels), -1)
        errors += (scorer(inputs)[:, : amounts.shape[1]] - amounts).abs().amax(1).cpu()
        if len(errors) >= _ENOUGH_ERRORS:
            break
    return float(torch.stack(errors).quantile(_WITHIN_TOLERANCE))
