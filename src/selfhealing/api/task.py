"""A task says what a model's labels and outputs mean. Healing and evaluation use the same one."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.models.scorer import Scorer
from selfhealing.api.criterion import Criterion
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin
from selfhealing.api.scores import class_scores


class ClassCredit(NamedTuple):
    """Each pair of a sample and a class that occurs in it."""

    rows: Tensor
    classes: Tensor
    credit: Tensor
    """How right the model is on that class in that sample, from 0 to 1."""


class PredictionTask(Plugin, Criterion):
    """What a wrong answer is, and how far two outputs lie apart.

    A subclass defines `lead`. The attacks, the judge, the allowance of clean accuracy and the
    training loss all follow from that. Scores have a row for each sample, and so have labels.
    """

    class_scores: ClassVar[bool] = False
    """Whether the scores are logits with a column for each class. Feedback, smoothing and most
    trainers need that."""

    def read(self, output: Any) -> Tensor:
        """Return the scores in a model's output."""
        return class_scores(output)

    def scorer(self, model: nn.Module, inputs: Tensor) -> Scorer:
        """Return the function from a batch like `inputs` to the model's scores."""
        return Scorer.reading(model, inputs, self.read)

    def labels_from(self, given: Tensor, inputs: Tensor) -> Tensor:
        """Return the user's labels for `inputs` in the form that the other methods take."""
        return given

    def own_labels(self, scores: Tensor) -> Tensor:
        """Return the model's own answers as labels. They stand in where the data has none."""
        raise InputError("this task needs labels: give the data as (inputs, labels)")

    def check_labels(self, labels: Tensor, scores: Tensor) -> None:
        """Raise `InputError` if `labels` don't go with a model that gives such `scores`."""

    def training_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return, for each sample, what fitting lowers."""
        return functional.softplus(self.lead(scores, labels))

    def output_loss(self, output: Any, labels: Tensor) -> Tensor:
        """Return each sample's training loss, from all that the model returned."""
        return self.training_loss(self.read(output), labels)

    def distance(self, scores: Tensor, reference: Tensor, temperature: float = 1.0) -> Tensor:
        """Return how far each sample's scores lie from the `reference`: 0 if they are the same.

        A higher `temperature` weighs large differences less.
        """
        return (scores - reference).flatten(1).square().mean(1) / temperature

    def hits(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return whether each answer is right: a sample's, a label's or a pixel's. NaN never is."""
        return self.correct(scores, labels) & ~scores.isnan().flatten(1).any(1)

    def credit(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return what each sample adds to the clean accuracy that healing keeps, from 0 to 1."""
        return self.hits(scores, labels).reshape(len(labels), -1).all(1).float()

    def credit_by_class(self, scores: Tensor, labels: Tensor) -> ClassCredit:
        """Split the credit by class, so that healing can protect each class.

        By default, labels that are single whole numbers are the classes, and others have none.
        """
        if labels.ndim == 1 and not labels.is_floating_point():
            return ClassCredit(torch.arange(len(labels)), labels, self.credit(scores, labels))
        return ClassCredit(torch.zeros(0).long(), torch.zeros(0).long(), torch.zeros(0))

    def chance(self, labels: Tensor) -> float:
        """Return the share of hits of the best constant answer, or 0 if that isn't known."""
        return 0.0
