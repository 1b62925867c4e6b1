"""Training a correction that has weights, to restore the pixels of patches."""

from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.fast import can_lower_precision, in_bfloat16
from selfhealing.api.correction import Corrector
from selfhealing.api.data import Samples, Splits
from selfhealing.plugins.feedback.corrections.examples import Examples, pixel_distance
from selfhealing.plugins.feedback.corrections.muon import Muon
from selfhealing.plugins.trainers.erm import ERM, LinearCycleLoop

_PATCH, _PATCHES_IN_A_STEP, _RATE = 48, 16, 0.003


def train_on_patches(
    corrector: Corrector, examples: Examples, epochs: int, minutes: float | None
) -> None:
    trainer = _Trainer(epochs=epochs, minutes=minutes, batch_size=_PATCHES_IN_A_STEP)
    PatchLoop(trainer, corrector, examples).run()


class _Trainer(ERM):
    def optimiser_of(self, model: nn.Module) -> torch.optim.Optimizer:
        return Muon(model.parameters(), _RATE)


class PatchLoop(LinearCycleLoop):
    """Each step takes a random patch of each of its examples."""

    label = "Learning to restore pictures"

    def __init__(self, trainer: ERM, corrector: Corrector, examples: Examples) -> None:
        self.examples = examples
        damaged = Samples.of(examples.damaged, torch.arange(len(examples.damaged)))
        super().__init__(trainer, corrector, Splits(damaged, damaged, ()))

    def batch_loss(self, x: Any, y: Tensor) -> Tensor:
        pairs = torch.cat([x, self.examples.clean[y.cpu()].to(x) / 255], 1)
        damaged, clean = random_patches(pairs, min(_PATCH, x.shape[2])).chunk(2, 1)
        with in_bfloat16(x.device, can_lower_precision(*self.placement)):
            corrected = self.model(damaged, self.examples.errors[y])
        return pixel_distance(corrected, clean)

    def identity(self) -> tuple[Any, Any]:
        return (self.trainer, self.data.train), None


def random_patches(pictures: Tensor, side: int) -> Tensor:
    """Cut a square at a random place from each picture. One that is too small is repeated."""
    repeats = [-(-side // size) for size in pictures.shape[2:]]
    pictures = pictures.tile(repeats) if max(repeats) > 1 else pictures
    tops, lefts = (torch.randint(size - side + 1, (len(pictures),)) for size in pictures.shape[2:])
    corners = zip(pictures, tops.tolist(), lefts.tolist(), strict=True)
    return torch.stack([x[:, top : top + side, left : left + side] for x, top, left in corners])
