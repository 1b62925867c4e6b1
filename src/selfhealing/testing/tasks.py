"""Checks on tasks."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.criterion import Goal
from selfhealing.api.errors import InputError
from selfhealing.api.task import PredictionTask
from selfhealing.testing import toys

_STEP = 0.01
"""A step on the scores that is short enough for their gradient to hold along it."""


def check_task(task: Any) -> Iterator[str]:
    if not isinstance(task, PredictionTask):
        raise InputError("It is no PredictionTask: subclass selfhealing.api.task.PredictionTask.")
    task, scores, labels = _on_a_toy_model(task)
    lead = task.lead(scores, labels)
    if lead.shape != (len(scores),):
        yield f"`lead` must give one value for each sample, not shape {tuple(lead.shape)}."
        return
    if not torch.allclose(lead[:2], task.lead(scores[:2], labels[:2]), atol=1e-6):
        yield "A sample's `lead` depends on its batch mates: take no mean or maximum over axis 0."
    if task.decisive and not task.correct(scores, labels).equal(lead <= 0):
        yield "`correct` must hold where `lead` is at most 0, or attacks aim at the wrong thing."
    if task.credit(torch.full_like(scores, torch.nan), labels).any():
        yield "Scores of NaN must never count as right."
    losses: dict[str, Callable[[Tensor], Tensor]] = {
        "loss": lambda moving: task.loss(moving, Goal(labels)),
        "training_loss": lambda moving: task.training_loss(moving, labels),
    }
    for name, loss in losses.items():
        if not (task.lead(_ascended(loss, scores), labels) - lead).mean() > 0:
            yield f"Raising `{name}` must raise `lead`: give both a gradient, in one direction."
    to_itself, to_others = task.distance(scores, scores), task.distance(scores, scores.flip(0))
    if to_itself.shape != lead.shape or to_itself.abs().max() > 1e-5 or to_others.min() <= 0:
        yield "`distance` must give each sample 0 for equal scores, and more for others."


def _on_a_toy_model(given: PredictionTask) -> tuple[PredictionTask, Tensor, Tensor]:
    """Return the task for a toy model, its scores, and other samples' labels, mostly wrong."""
    inputs, classes = toys.pictures().test.take()
    for model in (toys.network(), toys.segmenter()):
        with suppress(InputError), torch.no_grad():
            task = given.for_example(model(inputs), None)
            scores = task.scorer(model, inputs)(inputs)
            scores = scores + torch.randn_like(scores)
            try:
                labels = task.own_labels(scores.roll(1, 0))
            except InputError:  # it has none of its own
                labels = task.labels_from(classes, inputs)
            task.check_labels(labels, scores)
            return task, scores, labels
    raise InputError(
        "It takes neither class numbers as labels, nor its `own_labels` for a model of three "
        "outputs: define `own_labels`, so that it can be checked."
    )


def _ascended(loss: Callable[[Tensor], Tensor], scores: Tensor) -> Tensor:
    """Return `scores` after one step up the gradient of `loss`, if it has one."""
    with torch.enable_grad():
        moving = scores.clone().requires_grad_()
        if not (total := loss(moving).sum()).requires_grad:
            return scores
        (gradient,) = torch.autograd.grad(total, moving)
    return scores + _STEP * gradient.sign()
