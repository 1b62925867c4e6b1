"""Training a model to answer on damaged inputs as it did, at the start, on the clean ones.

It needs no labels. Some of each batch stays clean and weighs more, which keeps clean accuracy.
A sample of a rare class looks much like a damaged one of a common class, and would be "repaired"
into that class, so rare classes are drawn more often. A model's other outputs are matched too.
"""

from dataclasses import dataclass, replace
from math import ceil
from typing import Any, ClassVar, cast

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.flop_counter import FlopCounterMode

from selfhealing._internal.models.classes import rare_class_members
from selfhealing._internal.models.outputs import other_outputs, spread
from selfhealing._internal.progress.display import track
from selfhealing._internal.registry.corruptions import Corruptions, FunctionCorruption
from selfhealing._internal.torch.batches import first_outputs
from selfhealing._internal.torch.fast import channels_last
from selfhealing._internal.torch.state import in_eval_mode
from selfhealing.api.control import INPUT, ModelSummary
from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.layout import OnImages
from selfhealing.api.options import Number
from selfhealing.api.region import clipped
from selfhealing.api.scores import class_scores, placement
from selfhealing.api.threat import Bounds, edges
from selfhealing.plugins.feedback.disturbances.mimicry import Mimicry
from selfhealing.plugins.feedback.disturbances.mixture import Disturbances
from selfhealing.plugins.trainers.erm import ERM, STEP_PASSES, OneCycleLoop

_OPERATIONS = 3e12
"""By default, forward passes take this many in all: about four CPU minutes of training."""
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_EPOCHS = 2000, 60_000, 30
"""Limits to that default. Fewer samples teach too little, and more epochs would only overfit."""
_LEAST_EPOCHS = 3
"""Each sample's clean scores cost a pass, so it is used at least this often."""
_SHIFTED_FROM = 0.5
"""The share of training after which the model's own answers on shifted inputs can be trusted."""
_SPECTRUM_SAMPLES = 512
"""The clean and the shifted inputs' mean spectra are each taken on this many samples."""
_RARE_CLASS_SHARE = 0.7
"""Each rare class fills this much of an even share of the batch. The controller then errs as much
on the common classes, where the held-out samples are enough to show it."""
_MOST_MATCHED = 1024
"""Of a larger output than this, evenly spaced values are matched, since each sample's are kept."""
_SMALL_CHANGE = 0.05
"""In standard deviations: above this, the loss on another output grows linearly."""


class Distillation(ERM):
    """Matches the model's own softened scores on clean inputs, under random disturbances.

    A fifth of each batch stays clean and weighs three times as much. The number of samples follows
    the cost of the model's pass, between 2,000 and 60,000, and at most 30 passes over the data.
    """

    fits_any_task: ClassVar[bool] = False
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
    """What the scores are divided by in the loss."""
    clean_share: Number = Field(default=0.2, ge=0, lt=1)
    """The share of each batch that stays clean."""
    clean_weight: Number = Field(default=3.0, ge=0)
    """How much more each of those weighs."""

    def for_model(self, summary: ModelSummary) -> "Distillation":
        """Tell the disturbances where the input's channels are, unless their options say so."""
        site = summary.sites[0]
        if site.name != INPUT or not site.grid:
            return self
        layout = {"channels": "first" if site.feature_axis == 1 else "last"}
        disturbances = tuple(
            corruption.model_copy(update=layout)
            if isinstance(corruption, Disturbances | OnImages) and corruption.channels is None
            else corruption
            for corruption in self.disturbances
        )
        return self.model_copy(update={"disturbances": disturbances})

    def disturbed(self, inputs: Tensor, bounds: Bounds) -> Tensor:
        limits, disturbed = edges(bounds, inputs), inputs.clone()
        chosen = torch.randint(len(self.disturbances), (len(inputs),))
        for index, corruption in enumerate(self.disturbances):
            if (rows := chosen == index).any():
                corrupted = corruption.apply(inputs[rows], limits)
                # The bounds may be only the clean data's range, which a user's drift can leave.
                is_users = isinstance(corruption, FunctionCorruption)
                disturbed[rows] = corrupted if is_users else clipped(corrupted, limits)
        return disturbed

    def passes(self, model: nn.Module, samples: Samples) -> float:
        return (STEP_PASSES + 1 / _LEAST_EPOCHS) * self._total(model, samples)

    def train(self, model: nn.Module, data: Splits) -> dict[str, float]:
        self.check_data(data)
        if self.epochs and self.samples:
            raise InputError("give the trainer either epochs or samples")
        total = self._total(model, data.train)
        distinct = ceil(total / (self.epochs or _LEAST_EPOCHS))
        pool = data.train.part(torch.randperm(len(data.train))[:distinct])
        options = self.model_copy(update={"epochs": max(1, round(total / len(pool)))})
        with channels_last(model, pool):
            taught = Samples(_Inputs(pool), _clean_targets(model, pool), torch.arange(len(pool)))
            loop = _DistillationLoop(options, model, replace(data, train=taught))
            loop.run()
        return {"samples_seen": loop.taken * self.batch_size}

    def _total(self, model: nn.Module, samples: Samples) -> int:
        """Return the number of samples to train on, counting each time that one is used."""
        if self.epochs:
            return self.epochs * len(samples)
        if self.samples:
            return self.samples
        most = _MOST_EPOCHS * len(samples)
        if self.minutes:  # the clock ends training sooner
            return min(most, 10 * _MOST_SAMPLES)
        with FlopCounterMode(display=False) as counter:
            first_outputs(model, samples)  # a pass of two samples
        affordable = int(2 * _OPERATIONS / max(1, counter.get_total_flops()))
        return min(most, _MOST_SAMPLES, max(_FEWEST_SAMPLES, affordable))


class _DistillationLoop(OneCycleLoop):
    trainer: Distillation
    label = "Fitting under disturbances"

    def __init__(self, trainer: Distillation, model: nn.Module, data: Splits) -> None:
        super().__init__(trainer, model, data)
        with torch.no_grad(), in_eval_mode(model):
            output = model(data.train.take(slice(2))[0].to(*self.placement))
        self.classes = class_scores(output).shape[1]
        scores, others = data.train.labels.tensor_split([self.classes], 1)
        self.spread = spread(others).to(self.placement[0]) if others.shape[1] else None
        answers = data.task.own_labels(scores)
        members = rare_class_members(answers)
        self.rare_weights = (members / members.sum(0)).sum(1)
        # With several labels, each is present or absent, and so makes two classes.
        even_share = 1 / (2 * self.classes if answers.ndim == 2 else self.classes)
        self.rare_share = _RARE_CLASS_SHARE * even_share * members.shape[1]
        self.mimicry = data.shifted and Mimicry.of(
            *(self._some(part, _SPECTRUM_SAMPLES) for part in (data.train, data.shifted))
        )

    def new_schedule(self, steps: int) -> OneCycleLR:
        rate, warm_up = self.optimiser.defaults["lr"], max(0.1, 2 / steps)
        options: Any = {"anneal_strategy": "linear", "cycle_momentum": False}
        return OneCycleLR(self.optimiser, rate, steps, pct_start=warm_up, **options)

    def batch_loss(self, x: Tensor, y: Tensor) -> Tensor:
        """Disturb most of the batch, and return how far the outputs are from the clean ones, `y`.

        The first rows stay clean. With shifted inputs, a third of the others mimic those and,
        later in training, another third are those.
        """
        options, bounds, shifted = self.trainer, self.data.bounds, self.data.shifted
        clean, weights = round(options.clean_share * len(x)), y.new_ones(len(x))
        weights[:clean] = options.clean_weight
        self._put_in_rare_classes(x, y)
        x[clean:], originals = options.disturbed(x[clean:], bounds), x.clone()
        if shifted and self.mimicry:
            third = (len(x) - clean) // 3
            if third:  # an epoch's last batch may be too small to have any
                mimicked = self.mimicry(originals[-third:], self._some(shifted, third))
                x[-third:] = clipped(mimicked, edges(bounds, x))
            if self.done > _SHIFTED_FROM and third > 1:
                rows = slice(clean, clean + third)
                x[rows], y[rows] = self._self_taught(self._some(shifted, third))
        outputs = _flat_outputs(self.model(x))
        if not outputs.requires_grad:
            raise InputError("no gradient flows through the model: name an embedding, such as pca")
        scores, clean_scores = outputs[:, : self.classes], y[:, : self.classes]
        losses = self.data.task.distance(scores, clean_scores, options.temperature)
        if self.spread is not None:
            changes = (outputs - y)[:, self.classes :] / self.spread
            losses = losses + functional.smooth_l1_loss(
                changes, torch.zeros_like(changes), reduction="none", beta=_SMALL_CHANGE
            ).mean(1)
        return losses @ weights / weights.sum()

    def _put_in_rare_classes(self, x: Tensor, y: Tensor) -> None:
        """Replace some rows of the batch by samples of rare classes, each class equally often."""
        if self.rare_share and (rows := torch.rand(len(x)) < self.rare_share).any():
            drawn = self.rare_weights.multinomial(int(rows.sum()), replacement=True)
            inputs, targets = self.data.train.take(drawn)
            x[rows], y[rows] = inputs.to(x), targets.to(y)

    def _self_taught(self, shifted: Tensor) -> tuple[Tensor, Tensor]:
        """Return shifted inputs, disturbed a little more, with the model's answers made surer."""
        with torch.no_grad():
            targets = _flat_outputs(self.model(shifted)).clone()
        targets[:, : self.classes] *= 2
        harder = shifted.lerp(self.trainer.disturbed(shifted, self.data.bounds), 0.5)
        return harder, targets

    def update(self) -> None:
        if nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).isfinite():
            self.optimiser.step()

    def _some(self, samples: Samples, count: int) -> Tensor:
        """Return `count` random inputs, which repeat if there are too few."""
        rows = torch.randperm(len(samples))[:count]
        rows = rows.repeat(ceil(count / len(rows)))[:count] if len(rows) else rows
        return cast(Tensor, samples.take(rows)[0].to(*self.placement))

    def identity(self) -> tuple[Any, Any]:
        work, start = super().identity()
        return (work, self.data.shifted), start


@dataclass(frozen=True)
class _Inputs:
    samples: Samples

    def __getitem__(self, rows: Tensor) -> Any:
        return self.samples.take(rows)[0]


def _flat_outputs(output: Any) -> Tensor:
    """Return the class scores, followed by the values of the model's other outputs."""
    parts = [class_scores(output)]
    for values in other_outputs(output).values():
        if values.is_floating_point():
            flat = values.reshape(len(values), -1)
            step = ceil(flat.shape[1] / _MOST_MATCHED)
            parts.append(flat[:, ::step].to(parts[0]).nan_to_num(0, 0, 0))
    return torch.cat(parts, 1)


@torch.no_grad()
def _clean_targets(model: nn.Module, samples: Samples) -> Tensor:
    """Return the model's outputs on the clean samples, as `_flat_outputs` has them."""
    size = max(4, min(128, 2**21 // samples.take(slice(1))[0].numel()))
    parts = torch.arange(len(samples)).tensor_split(ceil(len(samples) / size))
    with in_eval_mode(model):
        inputs = (samples.take(rows)[0].to(*placement(model)) for rows in track(parts, "Scoring"))
        return torch.cat([_flat_outputs(model(batch)).cpu() for batch in inputs])
