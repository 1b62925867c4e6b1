"""Training a model to answer on damaged inputs as it did, at the start, on the clean ones.

It needs no labels. Some of each batch stays clean and weighs more, which keeps clean accuracy.
A sample of a rare class looks much like a damaged one of a common class, and would be "repaired"
into that class, so rare classes are drawn more often. A model's other outputs are matched too.
"""

import copy
from contextlib import nullcontext
from dataclasses import replace
from math import ceil
from typing import Any, ClassVar, NamedTuple, cast

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from selfhealing._internal.models.classes import rare_class_members
from selfhealing._internal.models.outputs import spread
from selfhealing._internal.registry.corruptions import Corruptions
from selfhealing._internal.torch.batches import first_outputs
from selfhealing._internal.torch.fast import can_lower_precision, channels_last, in_bfloat16
from selfhealing.api.control import ModelSummary
from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, with_default
from selfhealing.api.tasks.amounts import MOST_COLUMNS, huber_distance
from selfhealing.api.tensors import shapes_of, values_per_sample
from selfhealing.plugins.feedback.disturbances.applying import Layout, disturbed, layouts_at
from selfhealing.plugins.trainers.erm import ERM, STEP_PASSES, LinearCycleLoop

_OPERATIONS = 4e12
"""By default, forward passes take this many in all: a few CPU minutes of training."""
_OPERATIONS_PER_VALUE = 10_000
"""Disturbing and controlling one value of the input takes about as long as this many."""
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_EPOCHS = 4000, 60_000, 30
"""Limits to that default. Fewer samples teach too little, and more epochs would only overfit."""
PASSES_PER_SAMPLE = STEP_PASSES + 1
"""A step also takes a pass of the untrained model, for the clean outputs."""
COSTLY, _BATCH_IF_COSTLY = 10_000, 10
"""A model that affords fewer samples takes smaller steps, so as to take enough of them, and runs in
bfloat16 where the hardware has it."""
_MOST_ROUNDING = 0.05
"""That needs its outputs to change by less than this share of what a disturbance does."""
_TABLE_FACTOR = 4
"""A step on this many times the usual rows of a table takes hardly longer, and teaches more."""
_RARE_CLASS_SHARE = 0.7
"""Each rare class fills this much of an even share of the batch. The controller then errs as much
on the common classes, where the held-out samples are enough to show it."""
_SPREAD_SAMPLES = 32
"""The standard deviation of each further output is taken on this many samples."""


class Distillation(ERM):
    """Matches the model's own outputs on clean inputs, in the task's distance, under disturbances.

    A fifth of each batch stays clean and weighs three times as much. The number of samples follows
    the cost of the model's pass, between 4,000 and 60,000, and at most 30 passes over the data. A
    table takes four times as many, in larger steps. A costly model takes smaller steps.
    """

    fits_any_task: ClassVar[bool] = True
    disturbances: Corruptions = cast(Any, "disturbances")
    """Corruptions by name or table, or functions of a batch. Each sample meets one of them."""
    samples: PositiveInt | None = None
    """Samples to train on in all. The default follows the cost of the model's pass."""
    epochs: PositiveInt | None = None  # type: ignore[assignment]
    """Passes over all the data, in place of `samples`."""
    batch_size: int = Field(default=32, ge=4)
    """Samples per step."""
    learning_rate: Number | None = Field(default=0.01, gt=0)
    """The peak rate."""
    weight_decay: Number = Field(default=0.0, ge=0)
    """As the optimiser defines it."""
    temperature: Number = Field(default=2.0, gt=0)
    """What class scores are divided by in the loss."""
    clean_share: Number = Field(default=0.2, ge=0, lt=1)
    """The share of each batch that stays clean."""
    clean_weight: Number = Field(default=3.0, ge=0)
    """How much more each of those weighs."""
    layouts: dict[str, Layout] = Field(default_factory=dict)
    """Where each input's channels are, by its position or name. `heal` finds that out."""

    def for_model(self, summary: ModelSummary) -> "Distillation":
        return self.model_copy(update={"layouts": layouts_at(summary.sites) | self.layouts})

    def disturbed(self, inputs: Any, bounds: Any) -> Any:
        return disturbed(self.disturbances, inputs, bounds, self.layouts)

    def passes(self, model: nn.Module, samples: Samples) -> float:
        return PASSES_PER_SAMPLE * self._total(model, samples)

    def train(self, model: nn.Module, data: Splits) -> dict[str, float]:
        self.check_data(data)
        if self.epochs and self.samples:
            raise InputError("give the trainer either epochs or samples")
        teacher = data.teacher or copy.deepcopy(model).eval()
        total = self._total(teacher, data.train)
        epochs = self.epochs or ceil(total / len(data.train))
        pool = data.train.part(torch.randperm(len(data.train))[: ceil(total / epochs)])
        options = self.model_copy(update={"epochs": epochs})
        is_costly = affordable_samples(teacher, pool) < COSTLY
        if is_costly:
            options = with_default(options, "batch_size", _BATCH_IF_COSTLY)
        elif (factor := self._table_factor(pool)) > 1:
            options = options.model_copy(update={"batch_size": factor * self.batch_size})
        with channels_last(model, pool), channels_last(teacher, pool):
            loop = _DistillationLoop(options, model, replace(data, train=pool, teacher=teacher))
            loop.in_bfloat16 = is_costly and loop.bfloat16_is_close()
            loop.run()
        return {"samples_seen": loop.taken * options.batch_size}

    def _total(self, model: nn.Module, samples: Samples) -> int:
        """Return the number of samples to train on, counting each time that one is used."""
        if self.epochs:
            return self.epochs * len(samples)
        if self.samples:
            return self.samples
        factor = self._table_factor(samples)
        most = factor * _MOST_EPOCHS * len(samples)
        if self.minutes:  # the clock ends training sooner
            return min(most, 10 * _MOST_SAMPLES)
        affordable = max(_FEWEST_SAMPLES, affordable_samples(model, samples))
        return min(most, factor * _MOST_SAMPLES, affordable)

    def _table_factor(self, samples: Samples) -> int:
        """Return how many times the usual rows a step takes, if the user has set neither."""
        axes = max(map(len, shapes_of(samples.take(slice(1))[0])))
        is_table = axes <= 1 and not self.layouts
        is_free = not (self.samples or self.epochs) and self.left_at_default("batch_size")
        return _TABLE_FACTOR if is_table and is_free else 1


def affordable_samples(model: nn.Module, samples: Samples) -> int:
    """Return how many samples a few CPU minutes train on, by a count that no clock affects."""
    with FlopCounterMode(display=False) as counter:
        first_outputs(model, samples)  # a pass of two samples
    values = values_per_sample(samples.take(slice(1))[0])
    return int(_OPERATIONS / (counter.get_total_flops() / 2 + _OPERATIONS_PER_VALUE * values))


class _DistillationLoop(LinearCycleLoop):
    trainer: Distillation
    label = "Fitting under disturbances"
    in_bfloat16 = False

    def __init__(self, trainer: Distillation, model: nn.Module, data: Splits) -> None:
        super().__init__(trainer, model, data)
        some = self._taught(self._some(data.train, _SPREAD_SAMPLES))
        self.spreads = {name: spread(_as_columns(values)) for name, values in some.others.items()}
        labels = data.train.labels[data.train.ids]
        members = rare_class_members(labels)
        self.rare_weights = (members / members.sum(0)).sum(1)
        # With several labels, each is present or absent, and so makes two classes.
        classes = some.scores.shape[1] * (2 if labels.ndim == 2 else 1)
        self.rare_share = _RARE_CLASS_SHARE * members.shape[1] / classes

    def draw_batches(self) -> list[Tensor]:
        """Draw each rare class equally often, and batch samples of like sizes together."""
        train = self.data.train
        rows = torch.randperm(len(train))
        if self.rare_share and (replaced := torch.rand(len(rows)) < self.rare_share).any():
            rows[replaced] = self.rare_weights.multinomial(int(replaced.sum()), replacement=True)
        batches = [
            part for part in train.by_size(rows).split(self.trainer.batch_size) if len(part) > 1
        ]
        # Which samples stay clean must not depend on their size.
        shuffled = (batches[index] for index in torch.randperm(len(batches)).tolist())
        return [part[torch.randperm(len(part))] for part in shuffled]

    def batch_loss(self, x: Any, y: Tensor) -> Tensor:
        """Disturb all but the first rows. Return how far the outputs are from the clean ones."""
        options = self.trainer
        aim = self._taught(x)
        clean, weights = round(options.clean_share * len(x)), aim.scores.new_ones(len(x))
        weights[:clean] = options.clean_weight
        x[clean:] = options.disturbed(x[clean:], self.data.bounds)
        outputs = self._run(self.model, x)
        if not outputs.scores.requires_grad:
            raise InputError("no gradient flows through the model: name an embedding, such as pca")
        losses = self.data.task.distance(outputs.scores, aim.scores, options.temperature)
        for name, unit in self.spreads.items():
            changes = _as_columns(outputs.others[name] - aim.others[name]) / unit
            losses = losses + huber_distance(changes.nan_to_num(0, 0, 0)) / len(self.spreads)
        return losses @ weights / weights.sum()

    @torch.no_grad()
    def _taught(self, x: Any) -> "_Outputs":
        """Return the outputs that the model gave on `x` before training."""
        assert self.data.teacher is not None
        return self._run(self.data.teacher, x.clone())

    def bfloat16_is_close(self) -> bool:
        """Return whether the model runs faster in bfloat16, and answers nearly as before."""
        if not can_lower_precision(*self.placement):
            return False
        x = self._some(self.data.train, _BATCH_IF_COSTLY)
        exact = self._taught(x).scores
        disturbed = self._taught(self.trainer.disturbed(x, self.data.bounds)).scores
        self.in_bfloat16 = True
        try:
            rounded = self._taught(x).scores
        except RuntimeError:  # an operation that has no such kernel
            return False
        finally:
            self.in_bfloat16 = False
        rounding, damage = (self.data.task.distance(y, exact).mean() for y in (rounded, disturbed))
        return bool(rounding < _MOST_ROUNDING * damage)

    def _run(self, model: nn.Module, x: Any) -> "_Outputs":
        with in_bfloat16(self.placement[0]) if self.in_bfloat16 else nullcontext():
            output = model(x)
        task = self.data.task
        others = task.other_outputs(output)
        floats = {name: part.float() for name, part in others.items() if part.is_floating_point()}
        return _Outputs(task.read(output), floats)

    def _some(self, samples: Samples, count: int) -> Any:
        """Return up to `count` random inputs."""
        return samples.take(torch.randperm(len(samples))[:count])[0].to(*self.placement)


class _Outputs(NamedTuple):
    scores: Tensor
    others: dict[str, Tensor]


def _as_columns(values: Tensor) -> Tensor:
    """Return a few values as columns, which each have a spread, and more as a map with one."""
    values = values.reshape(len(values), -1) if values.ndim < 2 else values
    return values[..., None] if values.shape[1] > MOST_COLUMNS else values
