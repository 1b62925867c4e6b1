"""Regression: each output is an amount, which is right within a tolerance."""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional

from selfhealing._internal.models.outputs import spread
from selfhealing._internal.torch.precision import at_least_single, lower_median
from selfhealing.api.criterion import Goal
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number
from selfhealing.api.scores import amount_scores, score_tensor
from selfhealing.api.task import IN_SPREADS, OutputLoss, PredictionTask
from selfhealing.api.tasks.classes import check_finite
from selfhealing.api.tensors import AnyTensors, resampled

MOST_COLUMNS = 32
"""More amounts than this are a map or a sequence: they share one unit, and may vary in number."""
_SMALL_CHANGE = 0.05
"""In standard deviations: above this, the distance between two outputs grows linearly."""


def huber_distance(changes: Tensor) -> Tensor:
    """Return each sample's mean Huber loss, for changes that are in standard deviations."""
    zeros = torch.zeros_like(changes)
    losses = functional.smooth_l1_loss(changes, zeros, reduction="none", beta=_SMALL_CHANGE)
    return losses.reshape(len(losses), -1).mean(1)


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
    spreads: tuple[Annotated[Number, Field(gt=0)], ...] | None = None
    """The standard deviation of each output, or one for all, which `heal` measures. Without a
    tolerance, its allowance is on the mean absolute error in these units."""
    size: tuple[PositiveInt, ...] | None = None
    """The size that the last axes of a map or a sequence are compared at, which `heal` sets."""

    @property
    def unit(self) -> str:
        if self.tolerance is None:
            return "the output's standard deviation, in mean absolute error"
        return f"the share within {self.tolerance:.3g}"

    def for_example(self, output: Any, labels: AnyTensors | None) -> "Amounts":
        shape = score_tensor(output).shape[1:]
        if isinstance(labels, Tensor) and (amounts := labels[0].numel()) != shape.numel():
            raise InputError(
                f"the model has {shape.numel()} outputs, and a label {amounts} amounts"
            )
        is_flattened = isinstance(labels, Tensor) and labels.ndim == 2 and len(shape) > 1
        if self.size or shape.numel() <= MOST_COLUMNS or is_flattened:
            return self
        return self.model_copy(update={"size": tuple(shape[1:] if shape[0] == 1 else shape)})

    def fitted_to(self, scores: Tensor) -> "Amounts":
        outputs = _outputs(scores)
        spreads = spread(outputs if outputs.shape[1] <= MOST_COLUMNS else outputs[..., None])
        return self.model_copy(update={"spreads": self.spreads or tuple(spreads.view(-1).tolist())})

    def read(self, output: Any) -> Tensor:
        return amount_scores(resampled(score_tensor(output), self.size or ()))

    def labels_from(self, given: Tensor, inputs: AnyTensors) -> Tensor:
        check_finite(given)
        if self.tolerance is None and self.spreads is None:
            raise InputError("amounts need tolerance, the largest error that still counts as right")
        given = resampled(given, self.size or ()) if given.ndim > 2 or self._is_flat else given
        amounts = given.reshape(len(given), -1).to(inputs.dtype)
        return torch.cat([amounts, torch.full_like(amounts[:, :1], self.tolerance or 0)], 1)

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

    def distance(self, scores: Tensor, reference: Tensor, temperature: float = 1.0) -> Tensor:
        """Return Huber's loss, on the changes in units of each output's standard deviation."""
        return huber_distance(self._in_spreads(_outputs(scores - reference)))

    def credit(self, scores: Tensor, labels: Tensor) -> Tensor:
        if self.tolerance is None and self.spreads is not None:
            return 1 - self._errors(scores, labels).mean(1)
        return super().credit(scores, labels)

    def losses_by_output(
        self, scores: Tensor, plain_scores: Tensor, labels: Tensor
    ) -> dict[str, OutputLoss]:
        """Watch each of a few amounts alone, since a large one would hide a small one's errors."""
        if len(self.spreads or ()) < 2:
            return {}
        rises = self._errors(scores, labels) - self._errors(plain_scores, labels)
        return {f"[{column}]": OutputLoss(rise, IN_SPREADS) for column, rise in enumerate(rises.T)}

    @property
    def _is_flat(self) -> bool:
        return len(self.size or ()) == 1

    def _errors(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return the absolute errors in standard deviations. None counts for more than 1."""
        errors = self._in_spreads(_outputs(scores) - labels[:, :-1])
        return errors.abs().nan_to_num(1.0).clamp(max=1).float()

    def _in_spreads(self, changes: Tensor) -> Tensor:
        return changes / changes.new_tensor(self.spreads or 1.0)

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
