"""Regression: each output is an amount, which is right within a tolerance."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from selfhealing._internal.torch.precision import at_least_single, lower_median
from selfhealing.api.criterion import Goal
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number
from selfhealing.api.scores import amount_scores
from selfhealing.api.task import PredictionTask
from selfhealing.api.tasks.classes import check_finite


class Amounts(PredictionTask):
    """A regressor is right while each of its outputs is within the tolerance of its label.

    A row of labels has the amounts and then the tolerance. A row of scores has the outputs and
    then their negatives, so that too high and too low are rivals, as wrong classes are.
    """

    measure: ClassVar[str] = "share within tolerance"
    second_measure: ClassVar[str | None] = "mean error"
    kept: ClassVar[str] = "{}_error"
    tolerance: Number | None = Field(default=None, ge=0)
    """The largest error that counts as right. `heal` can take it from the model's own errors."""

    def read(self, output: Any) -> Tensor:
        return amount_scores(output)

    def labels_from(self, given: Tensor, inputs: Tensor) -> Tensor:
        check_finite(given)
        if self.tolerance is None:
            raise InputError("amounts need tolerance, the largest error that still counts as right")
        amounts = given.reshape(len(given), -1).to(inputs.dtype)
        return torch.cat([amounts, torch.full_like(amounts[:, :1], self.tolerance)], 1)

    def own_labels(self, scores: Tensor) -> Tensor:
        outputs = _outputs(scores).to(at_least_single(scores.dtype))
        return self.labels_from(outputs, outputs)

    def check_labels(self, labels: Tensor, scores: Tensor) -> None:
        outputs, amounts = _outputs(scores).shape[1], labels.shape[1] - 1
        if outputs != amounts:
            raise InputError(f"the model has {outputs} outputs, and a label {amounts} amounts")

    def training_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return Huber's loss, on the errors in units of the tolerance."""
        amounts, unit = labels[:, :-1].to(scores), labels[:, -1:].to(scores).clamp(min=1e-12)
        errors = (scores[:, : amounts.shape[1]] - amounts) / unit
        return functional.huber_loss(errors, torch.zeros_like(errors), reduction="none").mean(1)

    def chance(self, labels: Tensor) -> float:
        median = self.read(lower_median(labels, 0)[None, :-1])
        return float(self.correct(median, labels).float().mean())

    def excess(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return how far each output is beyond the tolerance, in each direction."""
        amounts, tolerance = labels[:, :-1], labels[:, -1:]
        return scores - torch.cat([amounts, -amounts], 1) - tolerance

    def lead(self, scores: Tensor, labels: Tensor) -> Tensor:
        return self.excess(scores, labels).amax(1)

    def loss(self, scores: Tensor, goal: Goal) -> Tensor:
        excess = self.excess(scores, goal.labels)
        if goal.rivals is None:
            return excess.amax(1)
        return excess.gather(1, goal.rivals[:, None])[:, 0]

    def rivals(self, scores: Tensor, labels: Tensor, most: int) -> Tensor:
        return self.excess(scores, labels).topk(min(most, scores.shape[1]), dim=1).indices

    def answers(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return the outputs, and then the largest of their errors."""
        outputs = _outputs(scores)
        error = (outputs - labels[:, :-1]).abs().nan_to_num(torch.inf, torch.inf)
        return torch.cat([outputs, error.amax(1, keepdim=True)], 1)

    def shown(self, labels: Tensor) -> Tensor:
        return labels[:, :-1].squeeze(1)

    def columns(self, answers: dict[str, Tensor]) -> dict[str, Tensor]:
        errors = torch.stack([stage[:, -1] for stage in answers.values()]).cummax(0).values
        outputs = super().columns({name: self.shown(stage) for name, stage in answers.items()})
        return outputs | dict(zip(map(self.kept.format, answers), errors, strict=True))


def _outputs(scores: Tensor) -> Tensor:
    """Return the model's own outputs, without their negatives."""
    return scores[:, : scores.shape[1] // 2]
