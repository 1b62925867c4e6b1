"""Empirical risk minimisation. Trainers that differ only in their loss build on it."""

from math import ceil
from time import monotonic
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import OneCycleLR

from selfhealing._internal.progress.budget import training_seconds
from selfhealing._internal.torch.batches import first_outputs
from selfhealing._internal.torch.fast import channels_last
from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin
from selfhealing.api.scores import placement
from selfhealing.plugins.trainers.loop import TrainingLoop

STEP_PASSES = 3
"""A forward and a backward pass take about as long as this many forward passes."""
_RATES = {"adamw": 0.003, "sgd": 0.1}
"""The usual peak rates of a one-cycle schedule."""
_FEWEST_STEPS = 4
"""The schedule divides by the length of each of its phases, so it needs a few steps."""
_SHIFT_SHARE = 8
"""Images shift by up to one part in this many: the 4 pixels in 32 that are usual on CIFAR."""


class ERM(Plugin):
    """Minibatch descent on cross-entropy, with a one-cycle learning rate."""

    fits_any_task: ClassVar[bool] = True
    epochs: PositiveInt = 10
    """Passes over the training data."""
    minutes: Number | None = Field(default=None, gt=0)
    """A time budget. The schedule is fitted to it, unless the epochs end sooner. The result then
    depends on the machine's speed, so the seed alone no longer repeats it."""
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
        """Return the loss of one batch, when the share `done` of training is over."""
        return data.task.output_loss(model(x), y).mean()

    def passes(self, model: nn.Module, samples: Samples) -> float:
        """Return the work of the whole training, in forward passes of one sample."""
        return self.epochs * len(samples) * self.passes_per_sample()

    def passes_per_sample(self) -> float:
        """Return the work of one sample in one step, in forward passes."""
        return STEP_PASSES

    def train(self, model: nn.Module, data: Splits) -> dict[str, float]:
        self.check_data(data)
        with channels_last(model, data.train):
            OneCycleLoop(self, model, data).run()
        return {}

    def check_data(self, data: Splits) -> None:
        if self.augment and len(data.shape) != 3:
            raise InputError(f"augment needs (channels, height, width) images, not {data.shape}")

    def optimiser_of(self, model: nn.Module) -> torch.optim.Optimizer:
        """Build the optimiser that the options ask for, over the model's weights."""
        weights, decay = list(model.parameters()), self.weight_decay
        if self.optimiser == "sgd":
            rate = self.learning_rate or _RATES["sgd"]
            return torch.optim.SGD(weights, rate, momentum=0.9, weight_decay=decay, nesterov=True)
        return torch.optim.AdamW(
            weights, self.learning_rate or _RATES["adamw"], weight_decay=decay, fused=True
        )


class OneCycleLoop(TrainingLoop):
    """Trains on shuffled batches, under a one-cycle rate that spans the epochs or the minutes."""

    def __init__(self, trainer: ERM, model: nn.Module, data: Splits) -> None:
        super().__init__(model, trainer.optimiser_of(model), trainer.epochs)
        self.trainer, self.data, self.placement = trainer, data, placement(model)
        self.steps = trainer.epochs * ceil(len(data.train) / trainer.batch_size)
        self.schedule = self.new_schedule(max(self.steps, _FEWEST_STEPS))
        self.taken = 0
        """The steps so far, in all epochs."""
        self.started = monotonic()

    def new_schedule(self, steps: int) -> OneCycleLR:
        return OneCycleLR(self.optimiser, self.optimiser.defaults["lr"], steps)

    @property
    def seconds(self) -> float:
        """The time spent so far, with that of the runs that this one resumes."""
        return monotonic() - self.started

    @property
    def time_share(self) -> float:
        """The share of the time budget that is spent, or 0 if there is no budget."""
        minutes = self.trainer.minutes
        return self.seconds / training_seconds(minutes) if minutes else 0.0

    @property
    def done(self) -> float:
        """The share of training that is over, by the steps or by the clock, whichever is ahead."""
        return min(1.0, max(self.taken / self.steps, self.time_share))

    def cut_short(self) -> bool:
        return self.time_share >= 1

    def continues(self) -> bool:
        out_of_time = self.taken > 0 and self.cut_short()
        return super().continues() and not out_of_time

    def planned_steps(self) -> int:
        share = min(1.0, self.time_share)
        planned = super().planned_steps()
        if not share:
            return planned
        steps_within_budget = round(self.taken / share)
        return min(planned, steps_within_budget)

    def draw_batches(self) -> list[Tensor]:
        batches = torch.randperm(len(self.data.train)).split(self.trainer.batch_size)
        return [rows for rows in batches if len(rows) > 1]  # batch normalisation needs two

    def step(self, rows: Tensor) -> Tensor:
        x, y = self.data.train.take(rows)
        device, dtype = self.placement
        x, y = x.to(device, dtype), y.to(device)
        if self.trainer.augment:
            x = _shifted_and_mirrored(x)
        loss = self.batch_loss(x, y)
        self.optimiser.zero_grad()
        loss.backward()
        self.update()
        self.taken += 1
        # The clock may be ahead of the steps, and the schedule then skips to where it is.
        reached = max(self.taken, int(self.time_share * self.steps))
        self.schedule.last_epoch = min(reached, self.schedule.total_steps - 1) - 1
        self.schedule.step()
        return loss

    def batch_loss(self, x: Any, y: Tensor) -> Tensor:
        return self.trainer.loss(self.model, x, y, self.data, self.done)

    def update(self) -> None:
        """Change the weights by their gradients."""
        self.optimiser.step()

    def identity(self) -> tuple[Any, Any]:
        samples = self.data.train
        return (self.trainer, samples, self.data.bounds), first_outputs(self.model, samples)

    def state_dict(self) -> dict[str, Any]:
        timing = {"schedule": self.schedule.state_dict(), "progress": [self.taken, self.seconds]}
        return {**super().state_dict(), **timing}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.schedule.load_state_dict(state["schedule"])
        self.taken, seconds = state["progress"]
        self.started = monotonic() - seconds


class LinearCycleLoop(OneCycleLoop):
    """The rate rises and falls in straight lines. Gradients are clipped, and NaN ones skipped."""

    def new_schedule(self, steps: int) -> OneCycleLR:
        rate, warm_up = self.optimiser.defaults["lr"], max(0.1, 2 / steps)
        options: Any = {"anneal_strategy": "linear", "cycle_momentum": False}
        return OneCycleLR(self.optimiser, rate, steps, pct_start=warm_up, **options)

    def update(self) -> None:
        if nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).isfinite():
            self.optimiser.step()


def _shifted_and_mirrored(images: Tensor) -> Tensor:
    """Return a random crop of each zero-padded image, mirrored with probability 1/2."""
    count, _, height, width = images.shape
    pad = max(1, min(height, width) // _SHIFT_SHARE)
    rows = torch.randint(2 * pad + 1, (count, 1)) + torch.arange(height)
    columns = torch.randint(2 * pad + 1, (count, 1)) + torch.arange(width)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    padded = functional.pad(images, [pad] * 4)
    crops = padded[torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None, :]]
    return crops.permute(0, 3, 1, 2)
