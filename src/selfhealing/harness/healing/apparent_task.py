"""The task that a model of tensors and its first batch show, where the user named none."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.models.outputs import names_an_embedding, sample_outputs
from selfhealing._internal.models.prepared import config_of
from selfhealing._internal.models.scorer import Scorer, run_checked
from selfhealing._internal.registry.lookup import name_of
from selfhealing.api.errors import InputError
from selfhealing.api.fitting_data import FittingData
from selfhealing.api.scores import is_map, main_tensor, score_tensor
from selfhealing.api.task import PredictionTask
from selfhealing.api.tasks import Amounts, Classes, Embedding, Masks, SeveralLabels, SeveralOutputs
from selfhealing.api.tasks.classes import are_amounts
from selfhealing.api.tasks.masks import USUAL_IGNORE
from selfhealing.api.tensors import AnyTensors, Tensors, concatenated
from selfhealing.harness.inputs.labels import shows_amounts

_WITHIN_TOLERANCE, _ENOUGH_ERRORS = 0.9, 512
"""The default tolerance holds this share of the model's own errors, on that many samples."""
_FOR_UNITS = 48
"""An output's unit, such as its standard deviation, is taken on this many samples."""
_FOR_SHAPES = 16
"""So many samples show an output's shape, and whether it is a probability."""
_FEWEST_FEATURES = 8
"""A vector of length 1 with at least this many values is an embedding."""
_BY_PROBLEM_TYPE: dict[Any, type[PredictionTask]] = {
    "regression": Amounts,
    "multi_label_classification": SeveralLabels,
}
"""The tasks that a Hugging Face config can name."""


def task_spec(task: Any) -> Any:
    """Return the user's `task` as one plugin, which for several tasks is `several-outputs`."""
    if isinstance(task, tuple | list) or (isinstance(task, Mapping) and "name" not in task):
        return {"name": "several-outputs", "outputs": task}
    return task


def task_to_heal(
    model: nn.Module, data: FittingData, named: PredictionTask | None, any_size: bool
) -> PredictionTask:
    """Return the `named` task, or else the one that the data shows, with its defaults filled in.

    With `any_size`, its scores have one shape at any size of the input, and amounts need no
    tolerance.
    """
    labels, few = data.example_labels, data.example[:_FOR_SHAPES]
    output = run_checked(model, few if len(few) > 1 else concatenated([few, few]))
    task = named or _apparent_task(model, output, labels)
    if type(named) in (Classes, Masks):
        _check_agrees(task, _task_by_labels(output, labels))
    if isinstance(task, Embedding) and labels is not None and not _are_vectors(labels):
        warnings.warn(
            "an embedding is held to its own clean output: labels go unused", stacklevel=1
        )
        data.drop_labels()
    if isinstance(task, Masks) and task.ignore_index is None:
        if isinstance(labels, Tensor):
            task.labels_from(labels, data.example)  # refuses masks of 0 and 255 alone
        # The labels come batch by batch, so the model's classes decide whether 255 is one of them.
        is_a_class = Scorer.probe(model, data.example).classes > USUAL_IGNORE
        task = task.model_copy(update={"ignore_index": -1 if is_a_class else USUAL_IGNORE})
    if isinstance(labels, Tensors) and not isinstance(task, SeveralOutputs):
        raise InputError("there are labels for several outputs: give a task for each")
    if any_size:
        task = task.for_example(output, data.example_labels)
    elif isinstance(task, Amounts):
        needs_one = task.tolerance is None and data.labelled
        return (
            task.model_copy(update={"tolerance": _usual_error(model, data)}) if needs_one else task
        )
    return task if task.class_scores else task.fitted_to(_some_scores(model, data, task))


def _apparent_task(model: nn.Module, output: Any, labels: AnyTensors | None) -> PredictionTask:
    if isinstance(labels, Tensors):
        return _task_of_each(output, labels)
    if names_an_embedding(output) or _has_length_one(output):
        return Embedding()
    if labels is None and (
        kind := _BY_PROBLEM_TYPE.get(getattr(config_of(model), "problem_type", ""))
    ):
        return kind()
    if not is_map(output):
        try:
            score_tensor(output)
        except InputError as error:
            raise InputError(
                f'{error}. To keep every output, name the task of each, as in task=("classes", '
                '"amounts")'
            ) from None
    return _task_by_labels(output, labels)


def _task_by_labels(output: Any, labels: AnyTensors | None) -> PredictionTask:
    if not isinstance(labels, Tensor):
        return Masks() if is_map(output) else Classes()
    if shows_amounts(labels, main_tensor(output)):
        return Amounts()
    if labels.ndim > 2:
        return Masks()
    return SeveralLabels() if _are_several_labels(labels) else Classes()


def _task_of_each(output: Any, labels: Tensors) -> SeveralOutputs:
    outputs = sample_outputs(output)
    names = [str(key) for key in labels.parts] if labels.by_name else list(outputs)
    if len(names) < len(labels.parts) or not outputs.keys() >= set(names):
        raise InputError(
            f"the labels are for {list(labels.parts)}, but the model returns {list(outputs)}"
        )
    pairs = zip(names, labels.parts.values(), strict=False)
    return SeveralOutputs(
        outputs={name: _task_by_labels(outputs[name], own) for name, own in pairs}
    )


def _are_several_labels(labels: Tensor) -> bool:
    """Return whether one batch already shows that rows of 0 and 1 are no one-hot classes."""
    if labels.ndim != 2 or labels.shape[1] == 1:
        return False
    return bool(((labels == 0) | (labels == 1)).all() and (labels.sum(1) != 1).any())


def _are_vectors(labels: AnyTensors) -> bool:
    return isinstance(labels, Tensor) and labels.ndim == 2 and are_amounts(labels)


def _has_length_one(output: Any) -> bool:
    """Return whether the output is normalised as only embeddings are."""
    if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < _FEWEST_FEATURES:
        return False
    # A sure classifier's probabilities have length 1 too, but they also sum to 1.
    lengths, sums = output.float().norm(dim=1), output.float().sum(1)
    return bool(((lengths - 1).abs() < 1e-3).all() and ((sums - 1).abs() > 1e-2).any())


def _check_agrees(named: PredictionTask, apparent: PredictionTask) -> None:
    if type(named) is type(apparent) or (named.class_scores and apparent.class_scores):
        return
    shown = f"the model and the data show {name_of('task', apparent)}"
    if isinstance(named, Masks) and named.ignore_index is not None:
        raise InputError(f"ignore_index is for masks, but {shown}")
    raise InputError(f"task is {name_of('task', named)!r}, but {shown}")


def _some_scores(model: nn.Module, data: FittingData, task: PredictionTask) -> Tensor:
    """Return the scores on the first samples."""
    scorer, scores = task.scorer(model, data.example), list[Tensor]()
    for inputs, _ in data.batches():
        scores += scorer(inputs[: _FOR_UNITS - len(scores)]).cpu()
        if len(scores) >= _FOR_UNITS:
            break
    return torch.stack(scores)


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
