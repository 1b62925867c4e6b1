"""Fitting a controller against a threat, through the closed loop and the frozen model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing.api.data import Samples, Splits, Trainer, class_labels
from selfhealing.api.errors import InputError
from selfhealing.api.region import clipped
from selfhealing.api.threat import Bounds, Corruption, edges
from selfhealing.harness.batches import Batch, check_labels
from selfhealing.harness.classifier import Scorer
from selfhealing.harness.guard import own_random_stream
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.threats import within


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


def fit_to_threat(healed: Healed, data: Splits, threat: Any, trainer: Trainer) -> None:
    """Train the law's weights. The model's own are frozen by the caller, and stay as they are."""
    if not any(weight.requires_grad for weight in healed.law.parameters()):
        raise InputError("nothing can learn from the threat: use the learned controller")
    for inputs, _ in data.train.batches(1024):
        within(inputs, data.bounds)
    if isinstance(threat, Corruption):
        source = _Corrupted(data.train, threat, data.bounds)
        data = replace(data, train=Samples.of(source, data.train.labels[data.train.ids]))
    with torch.enable_grad():
        trainer.train(_Trainable(healed), data)


class _Trainable(nn.Module):
    """Shows a trainer the law alone, so that it never touches the model's modes or gradients."""

    def __init__(self, healed: Healed) -> None:
        super().__init__()
        self.law, self._run = healed.law, healed.controlled

    def forward(self, inputs: Tensor) -> Any:
        with own_random_stream(inputs.device):
            return self._run(inputs.clone())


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
