"""Empirical risk minimisation. Trainers that differ only in their loss build on it."""

from math import ceil
from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import OneCycleLR

from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin
from selfhealing.api.scores import class_scores, placement, task_loss
from selfhealing.plugins.trainers.loop import TrainingLoop, channels_last, first_outputs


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
        with channels_last(model, data.train):
            _OneCycleLoop(self, model, self._optimiser(model), data).run()

    def _optimiser(self, model: nn.Module) -> torch.optim.Optimizer:
        weights, decay = list(model.parameters()), self.weight_decay
        if self.optimiser == "sgd":
            rate = self.learning_rate or 0.1
            return torch.optim.SGD(weights, rate, momentum=0.9, weight_decay=decay, nesterov=True)
        return torch.optim.AdamW(
            weights, self.learning_rate or 0.003, weight_decay=decay, fused=True
        )


class _OneCycleLoop(TrainingLoop):
    def __init__(
        self, trainer: ERM, model: nn.Module, optimiser: torch.optim.Optimizer, data: Splits
    ) -> None:
        super().__init__(model, optimiser, trainer.epochs)
        self.trainer, self.data, self.placement = trainer, data, placement(model)
        self.steps = trainer.epochs * ceil(len(data.train) / trainer.batch_size)
        # The schedule divides by the length of each of its phases, so it needs a few steps.
        self.schedule = OneCycleLR(optimiser, optimiser.defaults["lr"], max(self.steps, 4))

    def draw_batches(self) -> list[Tensor]:
        batches = torch.randperm(len(self.data.train)).split(self.trainer.batch_size)
        return [rows for rows in batches if len(rows) > 1]  # batch normalisation needs two

    def step(self, rows: Tensor) -> Tensor:
        x, y = self.data.train.take(rows)
        x, y = x.to(*self.placement), y.to(self.placement[0])
        x = _shifted_and_mirrored(x) if self.trainer.augment else x
        loss = self.trainer.loss(self.model, x, y, self.data, self.schedule.last_epoch / self.steps)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        self.schedule.step()
        return loss

    def identity(self) -> tuple[Any, Any]:
        samples = self.data.train
        return (self.trainer, samples, self.data.bounds), first_outputs(self.model, samples)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "schedule": self.schedule.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.schedule.load_state_dict(state["schedule"])


def _shifted_and_mirrored(images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    pad = max(1, min(height, width) // 8)
    rows = torch.randint(2 * pad + 1, (count, 1)) + torch.arange(height)
    columns = torch.randint(2 * pad + 1, (count, 1)) + torch.arange(width)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    padded = functional.pad(images, [pad] * 4)
    chosen = padded[torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None, :]]
    return chosen.permute(0, 3, 1, 2)
