"""Training a model to answer on damaged inputs as it did, at the start, on the clean ones.

It needs no labels. Some of each batch stays clean and weighs more, which keeps clean accuracy.
"""

from dataclasses import dataclass, replace
from math import ceil
from typing import Any, cast

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.flop_counter import FlopCounterMode

from selfhealing._progress.display import track
from selfhealing._registry.corruptions import Corruptions, FunctionCorruption
from selfhealing._torch.state import in_eval_mode
from selfhealing.api.control import ModelSummary
from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number
from selfhealing.api.region import clipped
from selfhealing.api.scores import class_scores, placement
from selfhealing.api.threat import Bounds, edges
from selfhealing.plugins.disturbances.mimicry import Mimicry
from selfhealing.plugins.trainers.erm import ERM, OneCycleLoop
from selfhealing.plugins.trainers.loop import channels_last, first_outputs

_OPERATIONS = 3e12
"""By default, forward passes take this many in all: about four CPU minutes of training."""
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_EPOCHS = 2000, 60_000, 30
_LEAST_EPOCHS = 3
"""Each sample's clean scores cost a pass, so it is used at least this often."""
_SHIFTED_FROM = 0.5
"""The share of training after which the model's own answers on shifted inputs can be trusted."""
_SPECTRUM_SAMPLES = 512


class Distillation(ERM):
    """Matches the model's own softened scores on clean inputs, under random disturbances.

    A fifth of each batch stays clean and weighs three times as much. The number of samples follows
    the cost of the model's pass, between 2,000 and 60,000, and at most 30 passes over the data.
    """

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
        """Our own disturbances learn where the input's channels are."""
        site, layout = summary.sites[0], {}
        if site.name == "input" and site.grid:
            layout = {"channels": "first" if site.feature_axis == 1 else "last"}
        told = [
            each.model_copy(update=layout) if getattr(each, "channels", "") is None else each  # type: ignore[attr-defined]
            for each in self.disturbances
        ]
        return self.model_copy(update={"disturbances": tuple(told)})

    def disturbed(self, inputs: Tensor, bounds: Bounds) -> Tensor:
        limits, found = edges(bounds, inputs), inputs.clone()
        chosen = torch.randint(len(self.disturbances), (len(inputs),))
        for index, corruption in enumerate(self.disturbances):
            if (rows := chosen == index).any():
                made = corruption.apply(inputs[rows], limits)
                # The bounds may be only the clean data's range, which a user's drift can leave.
                own = isinstance(corruption, FunctionCorruption)
                found[rows] = made if own else clipped(made, limits)
        return found

    def train(self, model: nn.Module, data: Splits) -> dict[str, float]:
        self.check_data(data)
        if self.epochs and self.samples:
            raise InputError("give the trainer either epochs or samples")
        count = len(data.train)
        total = self.epochs * count if self.epochs else self.samples or self._usual(model, data)
        pool = data.train.part(
            torch.randperm(count)[: ceil(total / (self.epochs or _LEAST_EPOCHS))]
        )
        options = self.model_copy(update={"epochs": max(1, round(total / len(pool)))})
        with channels_last(model, pool):
            taught = Samples(_Inputs(pool), _scores(model, pool), torch.arange(len(pool)))
            loop = _DistillationLoop(options, model, replace(data, train=taught))
            loop.run()
        return {"samples_seen": loop.taken * self.batch_size}

    def _usual(self, model: nn.Module, data: Splits) -> int:
        most = _MOST_EPOCHS * len(data.train)
        if self.minutes:
            return min(most, 10 * _MOST_SAMPLES)
        with FlopCounterMode(display=False) as counter:
            first_outputs(model, data.train)
        affordable = int(2 * _OPERATIONS / max(1, counter.get_total_flops()))
        return min(most, _MOST_SAMPLES, max(_FEWEST_SAMPLES, affordable))


class _DistillationLoop(OneCycleLoop):
    trainer: Distillation
    label = "Fitting under disturbances"

    def __init__(self, trainer: Distillation, model: nn.Module, data: Splits) -> None:
        super().__init__(trainer, model, data)
        self.several_labels = data.test.labels.ndim == 2
        self.mimicry = data.shifted and Mimicry.of(
            *(self._some(each, _SPECTRUM_SAMPLES) for each in (data.train, data.shifted))
        )

    def new_schedule(self, steps: int) -> OneCycleLR:
        rate, warm_up = self.optimiser.defaults["lr"], max(0.1, 2 / steps)
        options: Any = {"anneal_strategy": "linear", "cycle_momentum": False}
        return OneCycleLR(self.optimiser, rate, steps, pct_start=warm_up, **options)

    def batch_loss(self, x: Tensor, y: Tensor) -> Tensor:
        """`y` holds the clean scores."""
        options, bounds, shifted = self.trainer, self.data.bounds, self.data.shifted
        clean, weights = round(options.clean_share * len(x)), y.new_ones(len(x))
        weights[:clean] = options.clean_weight
        x[clean:], originals = options.disturbed(x[clean:], bounds), x.clone()
        if shifted and self.mimicry:
            third = (len(x) - clean) // 3
            mimicked = self.mimicry(originals[len(x) - third :], self._some(shifted, third))
            x[len(x) - third :] = clipped(mimicked, edges(bounds, x))
            if self.done > _SHIFTED_FROM and third > 1:
                rows = slice(clean, clean + third)
                x[rows], y[rows] = self._self_taught(self._some(shifted, third))
        scores = class_scores(self.model(x))
        if not scores.requires_grad:
            raise InputError("no gradient flows through the model: name an embedding, such as pca")
        return self._divergence(scores, y) @ weights / weights.sum()

    def _self_taught(self, shifted: Tensor) -> tuple[Tensor, Tensor]:
        """Shifted inputs, a little further disturbed, with the model's own answers made surer."""
        with torch.no_grad():
            scores = class_scores(self.model(shifted))
        harder = shifted.lerp(self.trainer.disturbed(shifted, self.data.bounds), 0.5)
        return harder, 2 * scores

    def _divergence(self, scores: Tensor, clean: Tensor) -> Tensor:
        pair = [each / self.trainer.temperature for each in (scores, clean)]
        if self.several_labels:
            pair = [torch.stack([each, 0 * each], 1) for each in pair]
        ours, theirs = (each.clamp(min=-1e4).log_softmax(1) for each in pair)
        divergence = functional.kl_div(ours, theirs, reduction="none", log_target=True)
        return divergence.flatten(1).sum(1) * self.trainer.temperature

    def update(self) -> None:
        if nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).isfinite():
            self.optimiser.step()

    def _some(self, samples: Samples, count: int) -> Tensor:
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


@torch.no_grad()
def _scores(model: nn.Module, samples: Samples) -> Tensor:
    size = max(4, min(128, 2**21 // samples.take(slice(1))[0].numel()))
    parts = torch.arange(len(samples)).tensor_split(ceil(len(samples) / size))
    with in_eval_mode(model):
        inputs = (samples.take(rows)[0].to(*placement(model)) for rows in track(parts, "Scoring"))
        return torch.cat([class_scores(model(each)).cpu() for each in inputs])
