"""Precision, recall and churn as constraints (Cotter et al., 2019)."""

from collections.abc import Callable
from typing import Any

import torch
from pydantic import Field, ImportString
from torch import Tensor, nn

from selfhealing._internal.models.probabilities import gives_probabilities
from selfhealing._internal.torch.state import in_eval_mode
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number
from selfhealing.api.requirements import Batch, Requirement, Task
from selfhealing.api.scores import class_scores, placement
from selfhealing.api.tensors import called
from selfhealing.plugins.constraints.decisions import OnDecisions, OnPositiveClass, predicted


class Precision(OnPositiveClass):
    """P(y = positive | ŷ = positive) ≥ level. Its value is 1 − precision."""

    level: Number = Field(gt=0, lt=1)
    """The least that it may be."""

    def requirement(self, task: Task) -> Requirement:
        who = type(self).__name__.lower()
        positive = self.positive_class(task, who)
        task.needs_labels(who)

        def smooth(batch: Batch) -> Tensor:
            among, hit = self.roles(self.softly(batch, positive), batch.labels == positive)
            return among * (1 - hit) / batch.mean(among).clamp(min=1 / len(among))

        def true(batch: Batch) -> Tensor:
            said = (predicted(batch) == positive).float()
            among, hit = self.roles(said, batch.labels == positive)
            return (1 - hit).where(among > 0, torch.nan)

        name, level = f"1 − {who}", round(1 - self.level, 12)
        return Requirement(
            (name,), level, smooth, true, conditional=True, positive=task.classes[positive]
        )

    def roles(self, said: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """The samples that the rate is among, and those that count as hits."""
        return said, truth.to(said)


class Recall(Precision):
    """P(ŷ = positive | y = positive) ≥ level. Its value is 1 − recall."""

    def roles(self, said: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        return truth.to(said), said


class PredictionChurn(OnDecisions):
    """P(ŷ ≠ the previous model's ŷ) ≤ level, so that an update changes few decisions.

    Gradients come from a hinge, which is least where no decision changes. A sigmoid is least where
    few samples lie near the boundary, and so can't bring the churn below a few percent.
    """

    level: Number = Field(ge=0, le=1)
    """The most that the share of changed decisions may be."""
    previous: ImportString[Callable[..., Any]] | None = None
    """The previous model, from inputs to scores. The default is the data's `previous` column."""

    def requirement(self, task: Task) -> Requirement:
        task.needs_classes("churn")
        parts = [each for each in (task.train, task.held_out) if each is not None]
        if self.previous is None and any(each.previous is None for each in parts):
            raise InputError("churn needs `previous`: the previous model, or its predictions")
        if self.previous is not None and task.train.previous is not None:
            raise InputError("give churn the previous model or its predictions, not both")
        threshold = 0.0
        if self.previous is not None:
            module = self.previous if isinstance(self.previous, nn.Module) else nn.Identity()
            few = task.train.samples.take(slice(4))[0].to(*placement(module))
            threshold = 0.5 * gives_probabilities(self.previous, few)
        return Requirement(
            ("churn",),
            self.level,
            lambda batch: (-self.lead(batch, self._before(batch, threshold))).relu(),
            judged=lambda batch: (predicted(batch) != self._before(batch, threshold)).float(),
        )

    def _before(self, batch: Batch, threshold: float) -> Tensor:
        if self.previous is None:
            assert batch.part.previous is not None
            return batch.part.previous[batch.rows].to(batch.inputs.device)
        module = self.previous if isinstance(self.previous, nn.Module) else nn.Identity()
        with torch.no_grad(), in_eval_mode(module):
            return class_scores(called(self.previous, batch.inputs), threshold).argmax(1)
