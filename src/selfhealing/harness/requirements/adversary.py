"""Claims of robustness, judged by the default suite and not by the attack that trained them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from selfhealing._internal.progress.display import track
from selfhealing._internal.torch.state import in_eval_mode
from selfhealing.api.measurement import Measurement, Reading, chunks_of, measured
from selfhealing.api.requirements import Adversary, Batch, Part, Requirement, Task
from selfhealing.api.scores import class_scores
from selfhealing.harness.evaluation.evaluate import evaluate

_LEAD = 1.0
"""In logits: how far ahead the true class starts when the suite is to push past a known loss."""
_ROUNDS = 3
"""The most times that the bar is raised for samples that went over it."""


def judged(
    model: nn.Module, task: Task, part: Part, requirements: Sequence[Requirement]
) -> Measurement:
    """`measured`, with each adversarial loss raised to the highest that the suite leads to."""
    found = measured(model, task, part, requirements)
    with torch.no_grad(), in_eval_mode(model):
        readings = [_attacked(model, task, part, each) for each in found.readings]
    return replace(found, readings=readings)


def _attacked(model: nn.Module, task: Task, part: Part, reading: Reading) -> Reading:
    if (adversary := reading.requirement.adversary) is None:
        return reading
    inputs, labels = part.samples.take()
    doubt = "the default suite attacks only class scores under cross-entropy"
    if task.loss is None:
        result = evaluate(model, (inputs, labels), bounds=task.bounds, **adversary.threat)
        inputs = result.adversarial
        doubt = "" if result.trusted else "the default suite doesn't trust its own result"
    highest = reading.samples[:, 0].maximum(_climbed(model, task, part, adversary, inputs))
    if task.loss is None and labels.ndim == 1:
        for label in track(labels.unique().tolist(), "Raising each class's loss"):
            rows = (labels == label).nonzero()[:, 0]
            highest[rows] = _raised(model, task, part.take(rows), adversary, highest[rows])
    highest = highest.clamp(max=reading.requirement.limits[1])
    return replace(reading, samples=highest[:, None], doubt=doubt)


def _climbed(
    model: nn.Module, task: Task, part: Part, adversary: Adversary, points: Tensor
) -> Tensor:
    losses = []
    for rows in chunks_of(part):
        batch = Batch(model, task, part, rows)
        losses.append(adversary.highest_loss(batch, points[rows].to(batch.inputs)).cpu())
    return torch.cat(losses).double()


def _raised(
    model: nn.Module, task: Task, part: Part, adversary: Adversary, highest: Tensor
) -> Tensor:
    """The highest losses of one class's samples, beyond the point where they turn wrong.

    The suite leaves a sample alone once it is wrong. No margin exceeds its loss, so with a bonus
    above the highest known loss every sample is right again, and the suite goes on.
    """
    rows = torch.arange(len(part))
    for _ in range(_ROUNDS):
        bonus, some = float(highest[rows].max()) + _LEAD, part.take(rows)
        favoured = _Favoured(model, int(part.labels[0]), bonus)
        result = evaluate(favoured, some.samples.take(), bounds=task.bounds, **adversary.threat)
        losses = _climbed(model, task, some, adversary, result.adversarial)
        highest[rows] = highest[rows].maximum(losses)
        if not len(rows := rows[losses > bonus]):
            break
    return highest


class _Favoured(nn.Module):
    """A model with a bonus added to one class's score."""

    def __init__(self, model: nn.Module, label: int, bonus: float) -> None:
        super().__init__()
        self.model, self.label, self.bonus = model, label, bonus

    def forward(self, inputs: Tensor) -> Tensor:
        scores = class_scores(self.model(inputs))
        favoured = torch.arange(scores.shape[1], device=scores.device) == self.label
        return scores + self.bonus * favoured
