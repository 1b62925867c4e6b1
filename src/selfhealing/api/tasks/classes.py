"""Classification: each sample has one class."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.models.scorer import Scorer
from selfhealing.api.criterion import Goal
from selfhealing.api.errors import InputError
from selfhealing.api.labels import check_labels, class_labels
from selfhealing.api.scores import margin, task_loss
from selfhealing.api.task import PredictionTask
from selfhealing.api.tensors import AnyTensors

_MOST_MISTAKEN = 10
"""With more values than this for a model of two classes, the labels are probably amounts."""
_LOWEST_LOGIT = -1e4
"""The logarithm of a probability of 0 is raised to this, which keeps a divergence finite."""
_IF_AMOUNTS = "if they are amounts, give tolerance, the largest error that still counts as right"


def are_amounts(labels: Tensor) -> bool:
    """Return whether any label is no whole number."""
    return labels.is_floating_point() and bool((labels % 1 != 0).any())


def check_finite(labels: Tensor) -> None:
    if labels.is_floating_point() and not labels.isfinite().all():
        raise InputError("the labels hold NaN or infinity")


def check_whole_numbers(labels: Tensor) -> None:
    check_finite(labels)
    if are_amounts(labels):
        fraction = labels[labels % 1 != 0][0]
        raise InputError(f"labels must be whole numbers, not {fraction:g}: {_IF_AMOUNTS}")


def divergence(scores: Tensor, reference: Tensor, temperature: float) -> Tensor:
    """Return the terms of KL(softmax(reference) ‖ softmax(scores)), with the classes on axis 1."""
    ours, theirs = (
        (logits / temperature).clamp(min=_LOWEST_LOGIT).log_softmax(1)
        for logits in (scores, reference)
    )
    return functional.kl_div(ours, theirs, reduction="none", log_target=True)


class Classifying(PredictionTask):
    """The base of tasks whose scores are logits of classes, and whose labels are class numbers.

    A subclass defines `lead`. It is trained on cross-entropy.
    """

    class_scores: ClassVar[bool] = True

    def scorer(self, model: nn.Module, inputs: AnyTensors) -> Scorer:
        return Scorer.probe(model, inputs)

    def check_labels(self, labels: Tensor, scores: Tensor) -> None:
        if scores.ndim > 2:
            raise InputError(
                "unless the labels are masks, the model must return class scores as "
                f"(batch, classes), not shape {tuple(scores.shape)}"
            )
        if scores.shape[1] == 2 and labels.ndim == 1 and len(labels.unique()) > _MOST_MISTAKEN:
            raise InputError(
                f"the model has two classes, and the labels many values: {_IF_AMOUNTS}"
            )
        check_labels(labels, scores.shape[1])

    def training_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        return task_loss(scores, labels, per_sample=True)

    def labels_from(self, given: Tensor, inputs: AnyTensors) -> Tensor:
        check_whole_numbers(given)
        return class_labels(given)

    def own_labels(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def distance(self, scores: Tensor, reference: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the Kullback-Leibler divergence of the softened probabilities."""
        return divergence(scores, reference, temperature).sum(1) * temperature

    def chance(self, labels: Tensor) -> float:
        return float(labels.bincount().max()) / len(labels)


class Classes(Classifying):
    """The model is wrong when any other class leads the true one."""

    def __init_subclass__(cls) -> None:
        # Its judging and its attacks' loss don't go by `lead`, so they would ignore another.
        raise InputError("a task of your own subclasses Classifying or PredictionTask, not Classes")

    def correct(self, scores: Tensor, labels: Tensor) -> Tensor:
        return scores.argmax(1) == labels

    def loss(self, scores: Tensor, goal: Goal) -> Tensor:
        return goal(scores)

    def rivals(self, scores: Tensor, labels: Tensor, most: int) -> Tensor:
        """Return the wrong classes with the highest scores, the highest first."""
        wrong = scores.scatter(1, labels[:, None], -torch.inf)
        return wrong.topk(min(most, scores.shape[1] - 1), dim=1).indices


class Targeted(Classifying):
    """The attacker must make one class lead. Attacks are handed that class as the label."""

    def lead(self, scores: Tensor, labels: Tensor) -> Tensor:
        return -margin(scores, labels)

    def correct(self, scores: Tensor, labels: Tensor) -> Tensor:
        return scores.argmax(1) != labels

    def loss(self, scores: Tensor, goal: Goal) -> Tensor:
        return -goal(scores)
