"""A task says what a model's labels and outputs mean. Healing and evaluation use the same one."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.models.outputs import sample_outputs, scores_in
from selfhealing._internal.models.scorer import Scorer
from selfhealing.api.criterion import Criterion
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin
from selfhealing.api.scores import class_scores
from selfhealing.api.tensors import AnyTensors

IN_SPREADS = "its standard deviation"
"""The unit of an output that has no other."""


class ClassCredit(NamedTuple):
    """Each pair of a sample and a class that occurs in it."""

    rows: Tensor
    classes: Tensor
    credit: Tensor
    """How right the model is on that class in that sample, from 0 to 1."""


class OutputLoss(NamedTuple):
    """What a controller costs on one output of the model."""

    lost: Tensor
    """For each sample, from -1 to 1."""
    unit: str
    """What that is a share of."""


class PredictionTask(Plugin, Criterion):
    """What a wrong answer is, and how far two outputs lie apart.

    A subclass defines `lead`. The attacks, the judge, the allowance of clean accuracy and the
    training loss all follow from that. Scores have a row for each sample, and so have labels.
    """

    class_scores: ClassVar[bool] = False
    """Whether the scores are logits with a column for each class. Smoothing and most trainers
    need that."""

    @property
    def unit(self) -> str:
        """What `credit`, and so `max_drop`, is a share of."""
        return self.measure

    def for_example(self, output: Any, labels: AnyTensors | None) -> "PredictionTask":
        """Return the task with the options that follow from one batch's output and labels.

        Its scores and labels then have one shape, whatever the size of the input.
        """
        return self

    def fitted_to(self, scores: Tensor) -> "PredictionTask":
        """Return the task with the options that follow from the scores on clean samples."""
        return self

    def read(self, output: Any) -> Tensor:
        """Return the scores in a model's output."""
        return class_scores(output)

    def main_output(self, output: Any) -> Tensor | None:
        """Return the tensor in a model's output that the scores say all about, if there is one."""
        return scores_in(output)

    def other_outputs(self, output: Any) -> dict[str, Tensor]:
        """Return the outputs that the scores don't cover. Healing keeps them as they are."""
        main = self.main_output(output)
        return {name: part for name, part in sample_outputs(output).items() if part is not main}

    def scorer(self, model: nn.Module, inputs: AnyTensors) -> Scorer:
        """Return the function from a batch like `inputs` to the model's scores."""
        return Scorer.reading(model, inputs, self.read)

    def labels_from(self, given: Tensor, inputs: AnyTensors) -> Tensor:
        """Return the user's labels for `inputs` in the form that the other methods take."""
        return given

    def own_labels(self, scores: Tensor) -> Tensor:
        """Return the model's own answers as labels. They stand in where the data has none."""
        raise InputError("this task needs labels: give the data as (inputs, labels)")

    def completed_labels(self, labels: Tensor, scores: Tensor) -> Tensor:
        """Return `labels`, with the model's own answers where a part of them is missing."""
        return labels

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

    def losses_by_output(
        self, scores: Tensor, plain_scores: Tensor, labels: Tensor
    ) -> dict[str, OutputLoss]:
        """If the scores stand for several outputs, return what each loses to the plain scores."""
        return {}

    def chance(self, labels: Tensor) -> float:
        """Return the share of hits of the best constant answer, or 0 if that isn't known."""
        return 0.0
