"""Empirical risk minimisation, and the training loop that other trainers build on."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin
from selfhealing.api.progress import track
from selfhealing.api.scores import class_scores, placement, task_loss


class ERM(Plugin):
    """Minibatch descent on cross-entropy, with a one-cycle learning rate."""

    epochs: PositiveInt = 10
    """Passes over the training data."""
    batch_size: int = Field(default=128, ge=2)
    """Samples per step."""
    optimiser: Literal["adamw", "sgd"] = "adamw"
    """`sgd` has Nesterov momentum."""
    learning_rate: Number | None = Field(default=None, gt=0)
    """The peak rate. The default is 0.003 for `adamw` and 0.1 for `sgd`."""
    weight_decay: Number = Field(default=5e-4, ge=0)
    """As the optimiser defines it."""
    augment: bool = False
    """Shift images by up to an eighth of their side, and mirror half of them."""

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, data: Splits, done: float) -> Tensor:
        """The loss of one batch, when the share `done` of training is over."""
        return task_loss(class_scores(model(x)), y)

    def train(self, model: nn.Module, data: Splits) -> None:
        if self.augment and len(data.shape) != 3:
            raise InputError(f"augment needs (channels, height, width) images, not {data.shape}")
        with _channels_last(model, data):
            self._descend(model, data)

    def _descend(self, model: nn.Module, data: Splits) -> None:
        device, dtype = placement(model)
        steps = self.epochs * ceil(len(data.train) / self.batch_size)
        optimiser = self._optimiser(model)
        peak = optimiser.defaults["lr"]
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, peak, max(steps, 4))
        model.train()
        for epoch in track(range(self.epochs), "Training"):
            total = torch.zeros((), device=device)
            for x, y in data.train.batches(self.batch_size, shuffle=True):
                if len(x) < 2:  # batch normalisation can't train on one sample
                    continue
                x, y = x.to(device, dtype), y.to(device)
                x = _shifted_and_mirrored(x) if self.augment else x
                with torch.enable_grad():
                    loss = self.loss(model, x, y, data, schedule.last_epoch / steps)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                schedule.step()
                total += loss.detach()
            if not total.isfinite():
                raise InputError(f"training diverged in epoch {epoch + 1}: lower learning_rate")
        model.eval().zero_grad()

    def _optimiser(self, model: nn.Module) -> torch.optim.Optimizer:
        weights, decay = list(model.parameters()), self.weight_decay
        if self.optimiser == "sgd":
            rate = self.learning_rate or 0.1
            return torch.optim.SGD(weights, rate, momentum=0.9, weight_decay=decay, nesterov=True)
        return torch.optim.AdamW(
            weights, self.learning_rate or 0.003, weight_decay=decay, fused=True
        )


@contextmanager
def _channels_last(model: nn.Module, data: Splits) -> Iterator[None]:
    """Hand `model` its images in the faster layout, unless it can't take that."""

    def convert(_module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return args[0].clone(memory_format=torch.channels_last), *args[1:]

    with model.register_forward_pre_hook(convert) as hook:
        try:
            with torch.no_grad():
                model.eval()(data.train.take(slice(2))[0].to(*placement(model)))
        except RuntimeError:  # no images, or a `view` that needs the plain layout
            hook.remove()
        yield


def _shifted_and_mirrored(images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    pad = max(1, min(height, width) // 8)
    rows = torch.randint(2 * pad + 1, (count, 1)) + torch.arange(height)
    columns = torch.randint(2 * pad + 1, (count, 1)) + torch.arange(width)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    padded = functional.pad(images, [pad] * 4)
    chosen = padded[torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None, :]]
    return chosen.permute(0, 3, 1, 2)
