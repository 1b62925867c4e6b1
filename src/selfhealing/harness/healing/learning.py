"""Fitting a controller against a threat, through the closed loop and the frozen model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from selfhealing._models.probabilities import AsLogits, gives_probabilities
from selfhealing.api.data import Samples, Splits, Trainer, class_labels
from selfhealing.api.errors import InputError
from selfhealing.api.region import clipped
from selfhealing.api.scores import placement
from selfhealing.api.threat import Bounds, Corruption, edges
from selfhealing.harness.core.guard import own_random_stream
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.inputs.batches import Batch, check_labels
from selfhealing.harness.inputs.scorer import Scorer
from selfhealing.harness.inputs.threats import within

_CHECKED_AT_ONCE = 256
"""Inputs are read from disk to be checked against the bounds, and large ones must fit."""


def training_data(data: Any, stream: Iterable[Batch], model: nn.Module, bounds: Bounds) -> Splits:
    """`data` for shuffled passes. Unlabelled inputs take the model's own predictions."""
    if not isinstance(data, Samples):
        inputs, labels, plain = [], [], None
        for batch, given in stream:
            plain = plain or Scorer.probe(model, batch)
            inputs.append(batch.cpu())
            labels.append((plain(batch).argmax(1) if given is None else given).cpu())
        data = Samples.of(torch.cat(inputs), class_labels(torch.cat(labels)))
        check_labels(data.labels, plain.classes if plain else 0)
    return Splits(data, data, (), bounds)


def fit_to_threat(healed: Healed, data: Splits, threat: Any, trainer: Trainer) -> dict[str, float]:
    """Train the law's weights, and return what the trainer reports of that, if anything.

    The model's own weights are frozen by the caller, and stay as they are.
    """
    if not any(weight.requires_grad for weight in healed.law.parameters()):
        raise InputError("nothing can learn from the threat: use the learned controller")
    for inputs, _ in data.train.batches(_CHECKED_AT_ONCE):
        within(inputs, data.bounds)
    if isinstance(threat, Corruption) and not getattr(trainer, "threats", ()):
        source = _Corrupted(data.train, threat, data.bounds)
        data = replace(data, train=Samples.of(source, data.train.labels[data.train.ids]))
    trainable: nn.Module = _Trainable(healed)
    if gives_probabilities(healed.model, data.train.take(slice(4))[0].to(*placement(healed))):
        trainable = AsLogits(trainable)
    with torch.enable_grad():
        if isinstance(trainer, _Reports):
            return trainer.fit(trainable, data)
        trainer.train(trainable, data)
    return {}


@runtime_checkable
class _Reports(Protocol):
    def fit(self, model: nn.Module, data: Splits) -> dict[str, float]:
        """As `train`, and returns figures on how that went."""


class _Trainable(nn.Module):
    """Shows a trainer the law alone, so that it never touches the model's modes or gradients."""

    def __init__(self, healed: Healed) -> None:
        super().__init__()
        self.law, self._run = healed.law, healed.controlled
        self._dtype = placement(healed.model)[1]

    def forward(self, inputs: Tensor) -> Any:
        with own_random_stream(inputs.device):
            return self._run(inputs.to(self._dtype or inputs.dtype, copy=True))


@dataclass(frozen=True)
class _Corrupted:
    """Inputs that are corrupted afresh each time that they are read."""

    clean: Samples
    corruption: Corruption
    bounds: Bounds

    def __getitem__(self, rows: Tensor) -> Tensor:
        inputs = self.clean.take(rows)[0]
        limits = edges(self.bounds, inputs)
        return clipped(self.corruption.apply(inputs, limits), limits)
