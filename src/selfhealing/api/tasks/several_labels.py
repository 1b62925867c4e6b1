"""Multi-label classification: each class is present or absent."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from selfhealing._internal.models.scorer import Scorer
from selfhealing.api.criterion import Goal
from selfhealing.api.errors import InputError
from selfhealing.api.labels import IGNORED
from selfhealing.api.scores import class_scores, task_loss
from selfhealing.api.task import ClassCredit
from selfhealing.api.tasks.classes import Classifying, divergence
from selfhealing.api.tensors import AnyTensors

_LOSS_RISE = 1.1
"""A sample counts as fallen if its loss grows by this factor."""
_SMALL_LOSS = 0.1
"""A loss below this, in nats, changes no ranking, however much it grew."""


class SeveralLabels(Classifying):
    """Each class is present or absent (the dissertation's Section 3.5.5).

    No sample is simply wrong, so each keeps its input of highest binary cross-entropy.
    """

    measure: ClassVar[str] = "mean average precision"
    decisive: ClassVar[bool] = False
    probabilities: bool = False
    """Whether the model ends in a sigmoid. `heal` finds that out."""

    @property
    def unit(self) -> str:
        return "the share of samples with every label right"

    def for_example(self, output: Any, labels: AnyTensors | None) -> "SeveralLabels":
        scores = class_scores(output)
        from_0_to_1 = bool(((scores >= 0) & (scores <= 1)).all())
        return self.model_copy(update={"probabilities": self.probabilities or from_0_to_1})

    def read(self, output: Any) -> Tensor:
        scores = class_scores(output)
        return scores.logit(torch.finfo(scores.dtype).eps) if self.probabilities else scores

    def scorer(self, model: nn.Module, inputs: AnyTensors) -> Scorer:
        if self.probabilities:
            return Scorer.reading(model, inputs, self.read)
        return super().scorer(model, inputs)

    def labels_from(self, given: Tensor, inputs: AnyTensors) -> Tensor:
        allowed = (given == 0) | (given == 1) | (given.long() == IGNORED)
        if given.ndim != 2 or not allowed.all():
            raise InputError("several labels must be rows of 0 and 1, with a column for each class")
        return given.long()

    def own_labels(self, scores: Tensor) -> Tensor:
        return (scores > 0).long()

    def lead(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return a value that rises with the loss, and is never positive."""
        return -1 / (1e-6 + task_loss(scores, labels, per_sample=True))

    def correct(self, scores: Tensor, labels: Tensor) -> Tensor:
        return scores.new_ones(len(scores), dtype=torch.bool)

    def loss(self, scores: Tensor, goal: Goal) -> Tensor:
        return goal(scores)

    def worsened(self, before: Tensor, after: Tensor) -> Tensor:
        return after > (before / _LOSS_RISE).clamp(min=-1 / _SMALL_LOSS)

    def distance(self, scores: Tensor, reference: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the sum of each label's own Kullback-Leibler divergence."""
        ours, theirs = (torch.stack([logits, 0 * logits], 1) for logits in (scores, reference))
        return divergence(ours, theirs, temperature).flatten(1).sum(1) * temperature

    def hits(self, scores: Tensor, labels: Tensor) -> Tensor:
        return (((scores > 0) == labels) | (labels == IGNORED)) & ~scores.isnan()

    def credit_by_class(self, scores: Tensor, labels: Tensor) -> ClassCredit:
        rows, classes = (labels == 1).nonzero(as_tuple=True)
        return ClassCredit(rows, classes, self.hits(scores, labels)[rows, classes].float())

    def chance(self, labels: Tensor) -> float:
        always_present, always_absent = ((labels != wrong).float().mean(0) for wrong in (0, 1))
        return float(torch.maximum(always_present, always_absent).mean())

    def answers(self, scores: Tensor, labels: Tensor) -> Tensor:
        return scores

    def columns(self, answers: dict[str, Tensor]) -> dict[str, Tensor]:
        return answers

    def aggregate(self, labels: Tensor, answers: Tensor) -> Callable[[Tensor], float]:
        """Return mean average precision, as scikit-learn has it. NaN is the worst score.

        The scores are sorted once, for all the resamples that an interval takes.
        """
        worst = torch.where(labels > 0, -torch.inf, torch.inf)
        ranked, order = answers.where(~answers.isnan(), worst).sort(0, descending=True)
        present, keys = labels.gather(0, order).double(), (-ranked).T.contiguous()
        known = present != IGNORED
        last_tied = torch.searchsorted(keys, keys, right=True).T - 1

        def mean_average_precision(rows: Tensor) -> float:
            weights = torch.bincount(rows, minlength=len(labels))[order] * known
            positives = weights * present
            precision = (positives.cumsum(0) / weights.cumsum(0).clamp(min=1)).gather(0, last_tied)
            by_class = (positives * precision).sum(0) / positives.sum(0)
            return float(by_class.nanmean().nan_to_num())

        return mean_average_precision
