"""Samples that fitting doesn't see, and what the undefended model answers on them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.models.outputs import spread
from selfhealing._internal.torch.batches import AnyBatch, joined
from selfhealing.api.cost import CleanCost
from selfhealing.api.data import Samples
from selfhealing.api.task import IN_SPREADS, OutputLoss, PredictionTask
from selfhealing.api.tasks import settled
from selfhealing.api.tensors import shapes_of

_SPREAD_SAMPLES = 256
"""An output's standard deviation is taken on this many samples."""


class HeldOut:
    """Measures what a controller costs on `batches`.

    The first `uniform` samples are drawn uniformly, or all if that is None. The others are further
    samples of rare classes, which count for their class alone.
    """

    def __init__(
        self,
        task: PredictionTask,
        scorer: Callable[[nn.Module, Any], Callable[[Any], Tensor]],
        output: Callable[[nn.Module, Any], Any],
        model: nn.Module,
        batches: Sequence[AnyBatch],
        uniform: int | None = None,
    ) -> None:
        self.scorer, self._output, self.model = scorer, output, model
        self.samples: Samples | None = None
        """The uniformly drawn samples, if a trainer is to check its progress on them."""
        self.inputs = [inputs for inputs, _ in batches]
        self.plain_scores = self.scores(model)
        given = [labels for _, labels in batches if labels is not None]
        labels = torch.cat(given).cpu() if given else task.own_labels(self.plain_scores)
        self.task, self.labels = settled(task, task.completed_labels(labels, self.plain_scores))
        self.task.check_labels(self.labels, self.plain_scores)
        self.before = self.right(self.plain_scores)
        """Each sample's credit under the undefended model."""
        self._uniform = uniform or len(self.labels)

    def __len__(self) -> int:
        """Return the number of uniformly drawn samples."""
        return self._uniform

    def scores(self, model: nn.Module, batches: Sequence[Any] | None = None) -> Tensor:
        """Return the scores of `model` on the held-out inputs, or on other `batches`."""
        scorer = self.scorer(model, self.inputs[0])
        return torch.cat([scorer(batch) for batch in batches or self.inputs]).cpu()

    def scores_among(self, model: nn.Module, batches: Sequence[Any], among: Tensor) -> Tensor:
        """Run `model` where the mask `among` holds. The other samples keep their plain scores."""
        if among.all():
            return self.scores(model, batches)
        scores = self.plain_scores[: len(among)].clone()
        if among.any():
            scores[among] = self.scores(model, _rows_of(batches, among))
        return scores

    def right(self, scores: Tensor) -> Tensor:
        """Return the credit of each of the first samples: 1 if right, or its pixels' share."""
        return self.task.credit(scores, self.labels[: len(scores)])

    def distance(self, scores: Tensor) -> Tensor:
        """Return how far each of the first samples' scores lie from the model's on clean data."""
        return self.task.distance(scores, self.plain_scores[: len(scores)])

    def cost(self, healed: nn.Module, among: Tensor | None = None) -> CleanCost:
        """Run `healed`, and compare all its outputs with the model's.

        With the mask `among`, it is the cost of controlling those samples alone.
        """
        if among is None:
            return self.cost_of(self.scores(healed), self.movements(healed))
        scores = self.scores_among(healed, self.inputs, among)
        return self.cost_of(scores, self.movements(healed)).where(among)

    def cost_of(self, scores: Tensor, moved: Mapping[str, OutputLoss] = {}) -> CleanCost:
        """Compare `scores`, which are those of the first samples, with the model's."""
        count = len(scores)
        lost = self.before[:count] - self.right(scores)
        before = self.task.credit_by_class(self.plain_scores[:count], self.labels[:count])
        class_lost = before.credit - self.task.credit_by_class(scores, self.labels[:count]).credit
        uniform = slice(min(count, len(self)))
        outputs = self.task.losses_by_output(
            scores[uniform], self.plain_scores[uniform], self.labels[uniform]
        )
        return CleanCost(
            lost[uniform],
            before.rows,
            before.classes,
            class_lost,
            {**outputs, **moved},
            self.task.unit,
        )

    @cached_property
    def _spreads(self) -> dict[str, Tensor]:
        """The standard deviation of each output other than the scores."""
        seen: dict[str, list[Tensor]] = {}
        count = 0
        for batch in self.inputs:
            for name, values in self._other_outputs(self.model, batch).items():
                # Maps and sequences differ in size from batch to batch, and have one spread.
                part = values if values.ndim <= 2 else values.flatten()
                seen.setdefault(name, []).append(part)
            count += len(batch)
            if not seen or count >= _SPREAD_SAMPLES:
                break
        return {name: spread(_joined_rows(parts)) for name, parts in seen.items()}

    def movements(self, healed: nn.Module) -> dict[str, OutputLoss]:
        """Return how far `healed` moves each output other than the scores, on each sample."""
        moved: dict[str, list[Tensor]] = {name: [] for name in self._spreads}
        for batch in self.inputs if moved else ():
            before, after = (self._other_outputs(model, batch) for model in (self.model, healed))
            for name, unit in self._spreads.items():
                moved[name].append(_movement(before[name], after[name], unit)[: len(batch)])
        return {
            name: OutputLoss(torch.cat(parts)[: len(self)].cpu(), IN_SPREADS)
            for name, parts in moved.items()
        }

    def _other_outputs(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return self.task.other_outputs(self._output(model, batch))


def _rows_of(batches: Sequence[Any], mask: Tensor) -> list[Any]:
    """Return the samples of `batches` that `mask` holds, in order, as batches of tensors."""
    masks = mask.split([len(batch) for batch in batches])
    parts = [batch[rows.nonzero()[:, 0]] for batch, rows in zip(batches, masks, strict=True)]
    size, chosen = max(map(len, batches)), []
    for _, alike in groupby((part for part in parts if len(part)), shapes_of):
        chosen += joined(list(alike)).split(size)
    return chosen


def _joined_rows(parts: list[Tensor]) -> Tensor:
    if len({part.shape[1:] for part in parts}) > 1:  # a value for each token
        return torch.cat([part.flatten() for part in parts])
    return torch.cat(parts)


def _movement(before: Tensor, after: Tensor, unit: Tensor) -> Tensor:
    """Return each sample's mean change in units of `unit`. No value counts for more than 1."""
    if before.shape != after.shape:
        return torch.ones(len(before))
    if before.is_floating_point():
        change = ((after - before).abs() / unit).nan_to_num(1.0).clamp(max=1)
        change = change.where((before != after) & ~(before.isnan() & after.isnan()), 0)
    else:
        change = before != after
    return change.float().reshape(len(before), -1).mean(1)
