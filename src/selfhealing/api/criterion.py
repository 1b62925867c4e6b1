"""What counts as a wrong answer, and so what an attack aims for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from selfhealing.api.scores import margin, task_loss


@dataclass(frozen=True)
class Goal:
    """A loss to raise, per sample. It is defined for any number of classes from two."""

    labels: Tensor
    rivals: Tensor | None = None
    """The wrong class to favour: the loss is its score less the true class's."""
    temperature: Tensor | None = None
    """Without rivals, the loss is a soft maximum of the wrong scores less the true one. At the
    default of 1 its gradient points as cross-entropy's does, but never underflows."""

    @classmethod
    def scaled_to(cls, scores: Tensor, labels: Tensor) -> "Goal":
        """Aim at any class, at a temperature that makes rescaling the model change nothing."""
        leading = scores.topk(min(10, scores.shape[1]), dim=1).values
        spread = leading[:, 0] - leading[:, leading.shape[1] // 2]
        return cls(labels, temperature=(spread / 6).clamp(min=1e-20))

    def __getitem__(self, rows: Tensor | slice) -> "Goal":
        others = (None if each is None else each[rows] for each in (self.rivals, self.temperature))
        return Goal(self.labels[rows], *others)

    def __call__(self, scores: Tensor) -> Tensor:
        if self.labels.ndim == 2:
            return task_loss(scores, self.labels, per_sample=True)
        own = self.labels[:, None]
        if self.rivals is not None:
            return (scores.gather(1, self.rivals[:, None]) - scores.gather(1, own))[:, 0]
        temperature = 1.0 if self.temperature is None else self.temperature[:, None]
        leads = ((scores - scores.gather(1, own)) / temperature).scatter(1, own, -torch.inf)
        return (leads.logsumexp(1, keepdim=True) * temperature)[:, 0]


class Criterion:
    """What counts as a wrong answer. This is the part of a task that attacks and the judge use.

    All else follows from `lead`, so a subclass needs to define only that. It may define the other
    methods to give attacks a better loss, or results another measure.
    """

    measure: ClassVar[str] = "accuracy"
    """The name of the figure that `clean`, `oblivious` and `robust` hold."""
    decisive: ClassVar[bool] = True
    """Whether each sample is simply right or wrong, so that the measure is a share of them."""
    second_measure: ClassVar[str | None] = None
    """What a result reports beside `measure`."""
    kept: ClassVar[str] = "{}"
    """The name of the column that holds a stage's `answers`, where the measures need them."""

    def lead(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return how far each sample is from right: above 0 if it is wrong, and differentiable.

        By default, that is the highest score of another class less that of the label.
        """
        return margin(scores, labels)

    def margin(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return `lead`, or infinity where that is NaN, which is never a right answer."""
        lead = self.lead(scores, labels)
        return lead.where(~lead.isnan(), torch.inf)

    def correct(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return whether the model is right on each sample."""
        return self.lead(scores, labels) <= 0

    def loss(self, scores: Tensor, goal: Goal) -> Tensor:
        """Return, for each sample, what an attack's gradient raises."""
        return self.lead(scores, goal.labels)

    def rivals(self, scores: Tensor, labels: Tensor, most: int) -> Tensor:
        """Return up to `most` wrong answers per sample that are each worth a run of an attack."""
        return labels.new_empty(len(labels), 0, dtype=torch.long)

    def worsened(self, before: Tensor, after: Tensor) -> Tensor:
        """Where no sample is simply wrong, say whether a margin rose enough to count as a fall."""
        return torch.zeros_like(before, dtype=torch.bool)

    def answers(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return what a result keeps of the scores. By default it is the highest one's index."""
        return scores.argmax(1)

    def shown(self, labels: Tensor) -> Tensor | None:
        """Return the labels as the table of samples has them, or None to leave them out."""
        return labels

    def columns(self, answers: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return that table's columns, from the clean, perhaps oblivious, and robust answers."""
        return {"prediction": answers["clean"], "adversarial_prediction": answers["robust"]}

    def aggregate(self, labels: Tensor, answers: Tensor) -> Callable[[Tensor], float]:
        """Where no sample is simply wrong, return the measure as a function of some rows."""
        raise NotImplementedError
