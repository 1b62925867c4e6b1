"""What a controller does to held-out samples: as they are, and perturbed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from selfhealing.api.data import IGNORED, class_labels
from selfhealing.api.scores import task_loss
from selfhealing.harness.healing.holdout import Holdout
from selfhealing.harness.inputs.batches import check_labels
from selfhealing.harness.inputs.scorer import Scorer

_MOST_PERTURBED = 512
"""Enough to see a gain of a few points, which is the least that a site must bring."""
_GRADIENT_BATCH = 32
"""A backward pass keeps every layer's state, so it takes smaller batches."""
_SIZES = [2 ** (step / 2) for step in range(-16, 3)]
"""The perturbations to try, in standard deviations of the inputs: from 1/256 to 2."""


class HeldOutTrial:
    def __init__(self, model: nn.Module, held: Holdout, size: int) -> None:
        self._batches = [inputs for inputs, _ in held.batches(size)]
        self._plain, self._size = Scorer.probe(model, self._batches[0]), size
        given = [labels for _, labels in held.batches(size) if labels is not None]
        scores = self._scores(model, self._batches)
        self._labels = class_labels(torch.cat(given)) if given else scores.argmax(1)
        check_labels(self._labels, self._plain.classes)
        self._before = self._right(scores)

    def lost(self, healed: nn.Module) -> Tensor:
        """Per clean sample: 1 where `healed` spoils the model's answer, -1 where it mends it."""
        return self._before - self._right(self._scores(healed, self._batches))

    def withstood(self, model: nn.Module) -> Tensor:
        """Per sample: 1 where `model` is right after a step up the undefended model's gradient."""
        return self._right(self._scores(model, self._perturbed))

    @cached_property
    def _perturbed(self) -> Sequence[Tensor]:
        """No threat is known, so the step is the least that spoils half of the right answers."""
        inputs = torch.cat(self._batches)[:_MOST_PERTURBED]
        pairs = zip(*(each.split(_GRADIENT_BATCH) for each in (inputs, self._labels)), strict=False)
        spread = inputs.std(0)
        # A value that never varies in the data may still be perturbed.
        step = torch.cat([self._uphill(x, y[: len(x)]) for x, y in pairs])
        step *= spread.maximum(spread.median())
        half, low, high = self._before[: len(inputs)].sum() / 2, 0, len(_SIZES) - 1
        while low < high:
            middle = (low + high) // 2
            moved = inputs.add(step, alpha=_SIZES[middle]).split(self._size)
            spoils = self._right(self._scores(self._plain.model, moved)).sum() <= half
            low, high = (low, middle) if spoils else (middle + 1, high)
        return list(inputs.add(step, alpha=_SIZES[high]).split(self._size))

    def _uphill(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """The gradient's signs, and random ones wherever the model gives no gradient."""
        signs = torch.randn(inputs.shape).sign().to(inputs)
        with torch.enable_grad():
            try:
                loss = task_loss(self._plain(moving := inputs.clone().requires_grad_()), labels)
                (gradient,) = torch.autograd.grad(loss, moving)
            except RuntimeError:
                return signs
        return gradient.sign().where(gradient.abs() > 0, signs)

    def _scores(self, model: nn.Module, batches: Sequence[Tensor]) -> Tensor:
        return torch.cat([replace(self._plain, model=model)(inputs) for inputs in batches])

    def _right(self, scores: Tensor) -> Tensor:
        labels = self._labels[: len(scores)]
        if labels.ndim == 1:
            return (scores.argmax(1) == labels).int()
        return (((scores > 0) == labels) | (labels == IGNORED)).all(1).int()
