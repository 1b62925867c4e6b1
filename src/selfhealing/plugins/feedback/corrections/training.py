"""Training the corrections that have weights: on patches, and then through the model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.fast import can_lower_precision, in_bfloat16
from selfhealing.api.correction import Corrector
from selfhealing.api.data import Samples, Splits
from selfhealing.plugins.feedback.corrections.examples import Examples, Source, pixel_distance
from selfhealing.plugins.feedback.corrections.muon import Muon
from selfhealing.plugins.feedback.corrections.states import StateDistance
from selfhealing.plugins.trainers.erm import ERM, LinearCycleLoop

_PATCH = 48
"""The side of a patch."""
_PIXEL_WEIGHT = 1.5
"""Beside the states' distance, the pixels' keeps the corrections from learning the classes."""


class CorrectorTrainer(ERM):
    def optimiser_of(self, model: nn.Module) -> torch.optim.Optimizer:
        assert self.learning_rate is not None
        return Muon(model.parameters(), self.learning_rate)


class _CorrectorLoop(LinearCycleLoop):
    def __init__(
        self, trainer: CorrectorTrainer, correctors: Sequence[Corrector], samples: Samples
    ) -> None:
        self.correctors = correctors
        super().__init__(trainer, nn.ModuleList(correctors), Splits(samples, samples, ()))

    def corrected(self, pictures: Tensor, errors: Tensor) -> Tensor:
        with in_bfloat16(pictures.device, can_lower_precision(*self.placement)):
            for corrector in self.correctors:
                pictures = corrector(pictures, errors)
        return pictures

    def identity(self) -> tuple[Any, Any]:
        return (self.trainer, self.data.train, self.label), None


class PatchLoop(_CorrectorLoop):
    """Each step restores the pixels of a random patch of each of its examples."""

    label = "Learning to restore pixels"

    def __init__(
        self, trainer: CorrectorTrainer, correctors: Sequence[Corrector], examples: Examples
    ) -> None:
        self.examples = examples
        rows = torch.arange(len(examples.damaged))
        super().__init__(trainer, correctors, Samples.of(examples.damaged, rows))

    def batch_loss(self, x: Any, y: Tensor) -> Tensor:
        pairs = torch.cat([x, self.examples.clean[y.cpu()].to(x) / 255], 1)
        damaged, clean = random_patches(pairs, min(_PATCH, x.shape[2])).chunk(2, 1)
        return pixel_distance(self.corrected(damaged, self.examples.errors[y]), clean)


class StateLoop(_CorrectorLoop):
    """Each step disturbs a few whole pictures afresh, and restores the model's states on them."""

    label = "Learning to restore the model's states"

    def __init__(
        self, trainer: CorrectorTrainer, source: Source, samples: Samples, distance: StateDistance
    ) -> None:
        self.source, self.distance = source, distance
        super().__init__(trainer, source.chain.learned, samples)

    def batch_loss(self, x: Any, y: Tensor) -> Tensor:
        with torch.no_grad():
            examples = self.source.corrected(self.source.examples(x))
        damaged, clean = examples.as_floats()
        corrected = self.corrected(damaged, examples.errors)
        of_states = self.distance(x, corrected.clamp(0, 1), clean)
        return of_states + _PIXEL_WEIGHT * pixel_distance(corrected, clean)


def random_patches(pictures: Tensor, side: int) -> Tensor:
    """Cut a square at a random place from each picture. One that is too small is repeated."""
    repeats = [-(-side // size) for size in pictures.shape[2:]]
    pictures = pictures.tile(repeats) if max(repeats) > 1 else pictures
    tops, lefts = (torch.randint(size - side + 1, (len(pictures),)) for size in pictures.shape[2:])
    corners = zip(pictures, tops.tolist(), lefts.tolist(), strict=True)
    return torch.stack([x[:, top : top + side, left : left + side] for x, top, left in corners])
