"""The labels that a regressor or a segmenter is healed on."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.models.scorer import Scorer, run_checked
from selfhealing._internal.torch.batches import AnyBatch
from selfhealing.api.data import IGNORED
from selfhealing.api.scores import is_map, main_tensor
from selfhealing.harness.healing.healer import FittingData
from selfhealing.harness.inputs.task_labels import USUAL_IGNORE, are_amounts, task_labels

_WITHIN, _ENOUGH = 0.9, 512
"""The default tolerance holds this share of the model's own errors, on that many samples."""


def task_options(
    model: nn.Module, data: FittingData, tolerance: float | None, ignore_index: int | None
) -> dict[str, Any]:
    """The modality's options with their defaults, or none if the model is a classifier."""
    labels, output = data.example_labels, run_checked(model, data.example[:2])
    if tolerance is None and labels is not None and _regresses(labels, main_tensor(output)):
        tolerance = _usual_error(model, data)
    if labels is not None and (tolerance, ignore_index, labels.ndim > 2) != (None, None, False):
        task_labels(labels, data.example, tolerance, ignore_index)  # which refuses a mismatch
    if tolerance is not None:
        return {"tolerance": tolerance}
    if not is_map(output) or (labels is not None and labels.ndim < 3):
        return {}
    usual = USUAL_IGNORE if Scorer.probe(model, data.example).classes <= USUAL_IGNORE else -1
    return {"ignore_index": usual if ignore_index is None else ignore_index}


def relabelled(
    model: nn.Module, data: FittingData, tolerance: float | None, ignore_index: int | None
) -> Iterator[AnyBatch]:
    for inputs, labels in data.batches():
        if labels is None and tolerance is not None:
            labels = main_tensor(run_checked(model, inputs))
        yield (
            inputs,
            None if labels is None else task_labels(labels, inputs, tolerance, ignore_index),
        )


def _regresses(labels: Tensor, output: Tensor | None) -> bool:
    """Whether there is a label for each output, and they are no classes."""
    if output is None or output[0].numel() != labels[0].numel():
        return False
    counts = labels.ndim < 3 and bool(((labels > 1) | (labels < 0) & (labels != IGNORED)).any())
    # Rows of probabilities are a classifier's soft labels.
    soft = labels.ndim == 2 and bool(
        (labels >= 0).all() and ((labels.sum(1) - 1).abs() < 1e-3).all()
    )
    return (are_amounts(labels) or counts) and not soft


def _usual_error(model: nn.Module, data: FittingData) -> float:
    errors: list[Tensor] = []
    scorer = Scorer.probe(model, data.example, amounts=True)
    for inputs, labels in data.batches():
        assert labels is not None
        amounts = labels.reshape(len(labels), -1)
        errors += (scorer(inputs)[:, : amounts.shape[1]] - amounts).abs().amax(1).cpu()
        if len(errors) >= _ENOUGH:
            break
    return float(torch.stack(errors).quantile(_WITHIN))
