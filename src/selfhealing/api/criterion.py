"""What counts as a wrong answer, and so what an attack aims for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from selfhealing.api.data import IGNORED
from selfhealing.api.scores import class_scores, margin, task_loss

_LOSS_RISE = 1.1
"""With several labels, a sample falls if its loss grows by this factor."""
_SMALL_LOSS = 0.1
"""A loss below this, in nats, changes no ranking, however much it grew."""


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
        """Towards any class, at a temperature that makes rescaling the model change nothing."""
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
        ahead = scores - scores.gather(1, own)
        heat = 1.0 if self.temperature is None else self.temperature[:, None]
        return ((ahead / heat).scatter(1, own, -torch.inf).logsumexp(1, keepdim=True) * heat)[:, 0]


@dataclass(frozen=True)
class Criterion:
    """The usual criterion: the model is wrong when any other class leads the true one."""

    measure: ClassVar[str] = "accuracy"
    decisive: ClassVar[bool] = True
    """Whether each sample is simply right or wrong, so that the measure is a share of them."""
    second_measure: ClassVar[str | None] = None
    """What a result reports beside `measure`."""
    kept: ClassVar[str] = "{}"
    """The name of the column that holds a stage's `answers`, where the measures need them."""

    def read(self, output: Any) -> Tensor:
        """The scores in a model's output."""
        return class_scores(output)

    def training_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        """What fitting lowers, for each sample."""
        return task_loss(scores, labels, per_sample=True)

    def hits(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Whether each answer is right: a sample's, a label's or a pixel's. NaN never is."""
        return self.correct(scores, labels) & ~scores.isnan().any(1)

    def credit(self, scores: Tensor, labels: Tensor) -> Tensor:
        """What each sample adds to the clean accuracy that healing must keep, from 0 to 1."""
        return self.hits(scores, labels).reshape(len(labels), -1).all(1).float()

    def chance(self, labels: Tensor) -> float:
        """The share of hits that the best constant answer has."""
        return float(labels.bincount().max()) / len(labels)

    def shown(self, labels: Tensor) -> Tensor | None:
        """The labels as a table of samples has them."""
        return labels

    def columns(self, answers: dict[str, Tensor]) -> dict[str, Tensor]:
        """What that table has of the answers at each stage: clean, perhaps oblivious, robust."""
        return {"prediction": answers["clean"], "adversarial_prediction": answers["robust"]}

    def worsened(self, before: Tensor, after: Tensor) -> Tensor:
        """Where no sample is simply wrong: whether its margin rose enough to count as a fall."""
        return torch.zeros_like(before, dtype=torch.bool)

    def margin(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Higher is better for the attacker, who has succeeded where it is positive.

        NaN is never a right answer, so there it is infinite.
        """
        found = self.lead(scores, labels)
        return found.where(~found.isnan(), torch.inf)

    def lead(self, scores: Tensor, labels: Tensor) -> Tensor:
        """The margin, for scores that are numbers."""
        return margin(scores, labels)

    def correct(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Whether the model withstands the attack."""
        return scores.argmax(1) == labels

    def answers(self, scores: Tensor, labels: Tensor) -> Tensor:
        """What a result keeps of the scores."""
        return scores.argmax(1)

    def loss(self, scores: Tensor, goal: Goal) -> Tensor:
        """What an attack's gradient raises."""
        return goal(scores)

    def rivals(self, scores: Tensor, labels: Tensor, most: int) -> Tensor:
        """Up to `most` classes per sample that are each worth a run, highest score first."""
        wrong = scores.scatter(1, labels[:, None], -torch.inf)
        return wrong.topk(min(most, scores.shape[1] - 1), dim=1).indices

    def aggregate(self, labels: Tensor, answers: Tensor) -> Callable[[Tensor], float]:
        """The measure, as a function of the rows that it is taken on."""
        return lambda rows: float((answers == labels)[rows].float().mean())


class Targeted(Criterion):
    """The attacker must make one class lead. Attacks are handed that class as the label."""

    def lead(self, scores: Tensor, labels: Tensor) -> Tensor:
        return -margin(scores, labels)

    def correct(self, scores: Tensor, labels: Tensor) -> Tensor:
        return scores.argmax(1) != labels

    def loss(self, scores: Tensor, goal: Goal) -> Tensor:
        return -goal(scores)

    def rivals(self, scores: Tensor, labels: Tensor, most: int) -> Tensor:
        """None: the target must pass all other classes at once."""
        return labels.new_empty(len(labels), 0)


class MultiLabel(Criterion):
    """Each class is present or absent (the dissertation's Section 3.5.5).

    No sample is simply wrong, so each keeps its input of highest binary cross-entropy.
    """

    measure, decisive = "mean average precision", False

    def lead(self, scores: Tensor, labels: Tensor) -> Tensor:
        """It rises with the loss, and is never positive."""
        return -1 / (1e-6 + task_loss(scores, labels, per_sample=True))

    def correct(self, scores: Tensor, labels: Tensor) -> Tensor:
        return scores.new_ones(len(scores), dtype=torch.bool)

    def answers(self, scores: Tensor, labels: Tensor) -> Tensor:
        return scores

    def columns(self, answers: dict[str, Tensor]) -> dict[str, Tensor]:
        return answers

    def hits(self, scores: Tensor, labels: Tensor) -> Tensor:
        return (((scores > 0) == labels) | (labels == IGNORED)) & ~scores.isnan()

    def chance(self, labels: Tensor) -> float:
        return float(torch.maximum(*((labels != n).float().mean(0) for n in (0, 1))).mean())

    def worsened(self, before: Tensor, after: Tensor) -> Tensor:
        return after > (before / _LOSS_RISE).clamp(min=-1 / _SMALL_LOSS)

    def rivals(self, scores: Tensor, labels: Tensor, most: int) -> Tensor:
        return labels.new_empty(len(labels), 0)

    def aggregate(self, labels: Tensor, answers: Tensor) -> Callable[[Tensor], float]:
        """It equals scikit-learn's, but sorts once for all resamples. NaN is the worst score."""
        worst = torch.where(labels > 0, -torch.inf, torch.inf)
        ranked, order = answers.where(~answers.isnan(), worst).sort(0, descending=True)
        hits, keys = labels.gather(0, order).double(), (-ranked).T.contiguous()
        known = hits != IGNORED
        last_tied = torch.searchsorted(keys, keys, right=True).T - 1

        def on(rows: Tensor) -> float:
            weights = torch.bincount(rows, minlength=len(labels))[order] * known
            found = weights * hits
            precision = (found.cumsum(0) / weights.cumsum(0).clamp(min=1)).gather(0, last_tied)
            return float(((found * precision).sum(0) / found.sum(0)).nanmean().nan_to_num())

        return on
