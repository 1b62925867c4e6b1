"""Training a correction that has weights.

It first learns to restore the pixels of many patches, which is cheap. A few whole pictures then
tune it through the model, to which a restored picture may look stranger than a damaged one.

A small network can't undo most kinds of damage, and its policy won't let it try. So after a first
look at all examples, both steps mostly take those on which it has shown a gain.
"""

from collections.abc import Callable, Sequence
from math import ceil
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
_PICTURES_IN_A_STEP, _TUNING_RATE = 2, 0.0006
_PIXEL_WEIGHT = 1.0
"""The weight of the pixels' distance in tuning, where usual damage costs the model 4.5."""
_LEAST_PROMISE = 0.05
"""Added to each example's gain, so that the correction also learns what to leave alone."""
_TUNED_ON = 1 / 3
"""The share of each batch that tuning takes."""

ModelLoss = Callable[[Tensor, Tensor], Tensor]
"""Maps corrected and clean pictures to how far the model's responses to them lie apart."""


def train_on_patches(
    corrector: Corrector, examples: Examples, epochs: int, minutes: float | None, by_promise: bool
) -> None:
    trainer = _Trainer(
        epochs=epochs, minutes=minutes, batch_size=_PATCHES_IN_A_STEP, learning_rate=_RATE
    )
    PatchLoop(trainer, corrector, examples, by_promise).run()


def most_promising(corrector: Corrector, batch: Examples) -> Examples:
    """Return a random part of `batch`, drawn by promise."""
    return batch.of(promise(corrector, batch).multinomial(ceil(_TUNED_ON * len(batch))))


@torch.no_grad()
def promise(corrector: Corrector, examples: Examples) -> Tensor:
    """Return weights that follow the share of each example's damage that `corrector` removes."""
    gains = []
    for rows in torch.arange(len(examples)).split(_PATCHES_IN_A_STEP):
        damaged, clean = (some := examples.of(rows)).as_floats()
        left = pixel_distance(corrector(damaged, some.errors).clamp(0, 1), clean)
        gains.append(1 - left / pixel_distance(damaged, clean))
    return torch.cat(gains).nan_to_num(0).clamp(min=0).cpu() + _LEAST_PROMISE


def tune_through_model(
    corrector: Corrector, examples: Sequence[Examples], loss: ModelLoss, minutes: float | None
) -> None:
    trainer = _Trainer(
        epochs=1, minutes=minutes, batch_size=_PICTURES_IN_A_STEP, learning_rate=_TUNING_RATE
    )
    pictures = [batch.of(slice(row, row + 1)) for batch in examples for row in range(len(batch))]
    if len(pictures) >= _PICTURES_IN_A_STEP:
        TuningLoop(trainer, corrector, pictures, loss).run()


class _Trainer(ERM):
    def optimiser_of(self, model: nn.Module) -> torch.optim.Optimizer:
        assert self.learning_rate is not None
        return Muon(model.parameters(), self.learning_rate)


class PatchLoop(LinearCycleLoop):
    """Each step takes a random patch of each of its examples."""

    label = "Learning to restore pictures"

    def __init__(
        self, trainer: ERM, corrector: Corrector, examples: Examples, by_promise: bool
    ) -> None:
        self.examples = examples
        self.weights = promise(corrector, examples) if by_promise else None
        damaged = Samples.of(examples.damaged, torch.arange(len(examples.damaged)))
        super().__init__(trainer, corrector, Splits(damaged, damaged, ()))

    def draw_batches(self) -> list[Tensor]:
        batches = super().draw_batches()
        if self.weights is None:
            return batches
        return [self.weights.multinomial(len(rows), replacement=True) for rows in batches]

    def batch_loss(self, x: Any, y: Tensor) -> Tensor:
        pairs = torch.cat([x, self.examples.clean[y.cpu()].to(x) / 255], 1)
        damaged, clean = random_patches(pairs, min(_PATCH, x.shape[2])).chunk(2, 1)
        with in_bfloat16(x.device, can_lower_precision(*self.placement)):
            corrected = self.model(damaged, self.examples.errors[y])
        return pixel_distance(corrected, clean).mean()

    def identity(self) -> tuple[Any, Any]:
        return (self.trainer, self.data.train), None


class TuningLoop(LinearCycleLoop):
    """Each picture passes the model alone, since they may differ in size."""

    label = "Tuning the restoration to the model"

    def __init__(
        self, trainer: ERM, corrector: Corrector, pictures: Sequence[Examples], loss: ModelLoss
    ) -> None:
        self.pictures, self.model_loss = pictures, loss
        errors = torch.cat([picture.errors for picture in pictures]).cpu()
        samples = Samples.of(errors, torch.arange(len(pictures)))
        super().__init__(trainer, corrector, Splits(samples, samples, ()))

    def batch_loss(self, x: Any, y: Tensor) -> Tensor:
        return torch.stack([self._loss(self.pictures[row]) for row in y.tolist()]).mean()

    def _loss(self, picture: Examples) -> Tensor:
        damaged, clean = picture.as_floats()
        corrected = self.model(damaged, picture.errors).clamp(0, 1)
        of_pixels = _PIXEL_WEIGHT * pixel_distance(corrected, clean)
        return (self.model_loss(corrected, clean) + of_pixels).mean()

    def identity(self) -> tuple[Any, Any]:
        return (self.trainer, self.data.train), None


def random_patches(pictures: Tensor, side: int) -> Tensor:
    """Cut a square at a random place from each picture. One that is too small is repeated."""
    repeats = [-(-side // size) for size in pictures.shape[2:]]
    pictures = pictures.tile(repeats) if max(repeats) > 1 else pictures
    tops, lefts = (torch.randint(size - side + 1, (len(pictures),)) for size in pictures.shape[2:])
    corners = zip(pictures, tops.tolist(), lefts.tolist(), strict=True)
    return torch.stack([x[:, top : top + side, left : left + side] for x, top, left in corners])
