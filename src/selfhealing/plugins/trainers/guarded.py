"""Short adversarial fine-tuning of a trained model, which is watched on held-out samples.

It starts from single-step examples (Wong et al., 2020). Two things go wrong with those: the model
may collapse to one answer, or learn to defeat that one step and no other. Each is met by going
back to the best weights so far, with gentler settings or a longer attack.
"""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR

from selfhealing._internal.torch.batches import first_outputs
from selfhealing._internal.torch.fast import channels_last
from selfhealing._internal.torch.state import in_eval_mode, seeded
from selfhealing.api.control import ModelSummary
from selfhealing.api.data import Splits
from selfhealing.api.options import Number
from selfhealing.api.scores import placement
from selfhealing.plugins.trainers.adversarial import PGDTraining
from selfhealing.plugins.trainers.erm import OneCycleLoop
from selfhealing.plugins.trainers.held_out import EXTRA_STEPS, Check, checked
from selfhealing.plugins.trainers.tempered import Tempered

_SHALLOW = {"steps": 2, "learning_rate": 0.003, "bfloat16": False}
"""A shallow model's passes are cheap, and too small to gain from bfloat16."""
_DEEP = {"steps": 1, "learning_rate": 0.006, "bfloat16": True}
"""Chosen on held-out CIFAR-10 training images, through a ResNet-20."""
_WARM_UP = 0.1
"""The share of training over which the rate rises. Fine-tuning needs little."""
_GRADIENT_NORM = 1.0
"""Gradients are clipped to this: the first attacked batches give ones many times larger."""
_HELD_SHARE, _FEWEST_HELD = 0.1, 8
"""Data too small to spare this many is checked on the training samples themselves."""
_CHECKS = 8
"""The most checks in a run, so that a failure costs at most an eighth of the training."""
_WORK_PER_CHECK = 6
"""Short runs have fewer checks, so that training does this many times their work."""
_FIRST_CHECK_SHARE = 0.01
"""The share of a time budget that the first check may take. It limits the held-out samples, where
the model is slow."""
_COLLAPSED = 1 / 3
"""A model has collapsed when less than this share of its lead over a constant answer is left."""
_OVERFITTED = 0.1
"""Training's attack is too weak when a longer one costs this much more accuracy."""
_MOST_STEPS, _MOST_CLEAN, _MORE_CLEAN = 8, 0.7, 0.2
"""Limits to the remedies, past which a step would cost too much, or hardly attack at all."""


class GuardedTraining(PGDTraining):
    """PGD training that recovers from collapse and from overfitting, and keeps its best weights.

    In `heal`, it makes 6 passes over the data, on adversarial examples of one gradient step for a
    deep model and two for a shallow one. The attacker's budget grows over the first fifth of
    training, and a tenth of each batch stays clean. Deep models train in bfloat16 where the
    hardware has it and its rounding is small beside the attack.

    The trainer holds out up to 256 samples, and checks clean and attacked accuracy on them up to
    eight times. If the model has collapsed towards one answer, or the loss isn't finite, it goes
    back to the best weights, halves the learning rate, and leaves more of each batch clean. If a
    longer attack breaks over a tenth of the samples more than training's own, it doubles the
    attack's steps and goes back. At the end it keeps the best weights, and warns if those are the
    ones it began with.

    `healed.summary()` has the last figures and the number of recoveries. Those checks use a short
    attack, so they are too high as a measure of robustness. Only `evaluate` gives that.
    """

    epochs: PositiveInt = 6
    """Passes over the training data."""
    batch_size: int = Field(default=32, ge=2)
    """Samples per step."""
    steps: PositiveInt | None = None  # type: ignore[assignment]
    """The attack's steps at first. The default is 1, or 2 where `heal` finds a shallow model."""
    learning_rate: Number | None = Field(default=None, gt=0)
    """The peak rate. The default is 0.003, or 0.006 where `heal` finds a deep model."""
    clean_share: Number = Field(default=0.1, ge=0, lt=1)
    """The share of each batch that is left unattacked at first."""
    held_out: PositiveInt = 256
    """The most samples to hold out for the checks. It never takes more than a tenth."""
    temperature: Number | None = Field(default=None, gt=0)
    """What the scores are divided by in the loss. The default follows the model's confidence."""
    bfloat16: bool | None = None
    """Train in bfloat16 where the hardware has it and its rounding is small beside the attack.
    The default is to, except where `heal` finds a shallow model."""

    def for_model(self, summary: ModelSummary) -> "GuardedTraining":
        return self._with_defaults(_DEEP if summary.deep else _SHALLOW)

    def train(self, model: nn.Module, data: Splits) -> dict[str, float]:
        """Train, and return the held-out accuracies of the weights kept, and the recoveries."""
        self.check_data(data)
        with channels_last(model, data.train):
            loop = _GuardedLoop(self._with_defaults({"steps": 1, "bfloat16": True}), model, data)
            loop.run()
            return loop.finish()

    def _with_defaults(self, defaults: dict[str, Any]) -> "GuardedTraining":
        """Return a copy in which `defaults` fill the options that are None."""
        return self.model_copy(
            update={key: value for key, value in defaults.items() if getattr(self, key) is None}
        )


class _GuardedLoop(OneCycleLoop):
    """Checks the model on held-out samples between steps, and rewinds it when a check fails."""

    def __init__(self, trainer: GuardedTraining, model: nn.Module, data: Splits) -> None:
        held, rest = data.held_out, data.train
        if held is None:
            count = min(trainer.held_out, int(_HELD_SHARE * len(data.train)))
            held, rest = data.train.split(count, int(torch.randint(2**31, ())))
            if count < _FEWEST_HELD:
                held = rest = data.train
        self.held = held.part(torch.randperm(len(held))[: trainer.held_out])
        super().__init__(trainer, model, replace(data, train=rest))
        self.options = trainer
        """The options as they were given."""
        self.current = trainer
        """The options as the recoveries have changed them."""
        self.view = self._tempered_view(model)
        self.first: Check | None = None
        """The check of the weights that training began with."""
        self.recoveries = 0
        self.rewound = 0.0
        """The share of training that the recoveries have undone."""
        self.checked_at = 0.0
        """The share of training that was over at the last check."""
        self.check_seconds = 0.0
        """The time that the last check took."""

    def new_schedule(self, steps: int) -> OneCycleLR:
        rate, warm_up = self.optimiser.defaults["lr"], max(_WARM_UP, 2 / steps)
        return OneCycleLR(self.optimiser, rate, steps, pct_start=warm_up, anneal_strategy="linear")

    @property
    def time_share(self) -> float:
        """The share of the time budget that is spent, with the time for a last check set aside."""
        minutes = self.options.minutes
        return (self.seconds + self.check_seconds) / (60 * minutes) if minutes else 0.0

    def step(self, rows: Tensor) -> Tensor:
        if self.first is None:
            self._run_first_check()
        loss = super().step(rows)
        if not loss.isfinite() or self._check_is_due():
            self._act_on_check(self._measure(), diverged=not loss.isfinite())
        return loss.nan_to_num(0.0, 0.0, 0.0)

    def batch_loss(self, x: Tensor, y: Tensor) -> Tensor:
        return self.current.loss(self.view, x, y, self.data, self.done - self.rewound)

    def update(self) -> None:
        if nn.utils.clip_grad_norm_(self.model.parameters(), _GRADIENT_NORM).isfinite():
            self.optimiser.step()

    def finish(self) -> dict[str, float]:
        """Load the best weights, and return their figures."""
        if self.first is None:
            self._run_first_check()
        last = self._measure()
        if not self._has_collapsed(last):
            self._keep_if_best(last)
        self.model.load_state_dict(self.best_weights, strict=False)
        if not self.best_at:
            warnings.warn(
                "training never did better than its start on held-out samples, so the weights are "
                "unchanged: give it more time or data, or a smaller budget",
                stacklevel=1,
            )
        return {
            "held_out": self.best.samples,
            "clean": self.best.clean,
            "attacked": self.best.attacked,
            "recoveries": self.recoveries,
            "attack_steps": self.current.steps or 1,
            "samples_seen": self.taken * self.options.batch_size,
        }

    def _tempered_view(self, model: nn.Module) -> Tempered:
        """Wrap the model in the temperature and the precision that it is trained at."""
        x, y = next(self._held_batches())
        with in_eval_mode(model), seeded(0):
            view = Tempered.of(model, self.data.task, x, self.options.temperature)
            if self.options.bfloat16:
                loss = partial(self.data.task.output_loss, labels=y)
                view.try_bfloat16(x, self.options.worst(view, x, self.data, 1.0, loss))
        return view

    def _held_batches(self, seconds: float | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the held-out samples in batches.

        If `seconds` pass first, the samples that are left stay out of every check.
        """
        start, size = self.seconds, self.options.batch_size
        for rows in torch.arange(len(self.held)).tensor_split(max(1, len(self.held) // size)):
            x, y = self.held.take(rows)
            yield x.to(*placement(self.model)), y.to(self.placement[0])
            if seconds is not None and self.seconds - start > seconds:
                self.held = self.held.part(slice(int(rows[-1]) + 1))
                return

    def _measure(self, seconds: float | None = None) -> Check:
        """Run a check, and note when it was made and how long it took."""
        start = self.seconds
        check = checked(self.view, self._held_batches(seconds), self.current, self.data)
        self.checked_at, self.check_seconds = self.done, self.seconds - start
        return check

    def _run_first_check(self) -> None:
        minutes = self.options.minutes
        seconds = 60 * minutes * _FIRST_CHECK_SHARE if minutes else None
        self.first = self._measure(seconds)
        self.record = self.first.score
        """The highest score of any check so far."""
        self._keep(self.first, at=0.0)

    def _check_is_due(self) -> bool:
        """Return whether the last check is far enough behind, and the end far enough ahead."""
        steps = self.current.steps or 1
        training_work = self.planned_steps() * self.options.batch_size * (steps + 1)
        check_work = len(self.held) * (steps + EXTRA_STEPS)
        gap = max(1 / _CHECKS, _WORK_PER_CHECK * check_work / training_work)
        return self.checked_at + gap <= self.done < 1 - gap / 2

    def _has_collapsed(self, check: Check) -> bool:
        """Return whether the model has collapsed. One that began near chance can't."""
        assert self.first is not None
        first_lead = self.first.clean - check.chance
        lead = check.clean - check.chance
        return first_lead > check.error and lead < _COLLAPSED * first_lead

    def _act_on_check(self, check: Check, diverged: bool) -> None:
        """Keep the weights, or go back with a remedy for a collapse or for too weak an attack."""
        options = self.current
        if diverged or self._has_collapsed(check):
            clean_share = max(
                options.clean_share, min(_MOST_CLEAN, options.clean_share + _MORE_CLEAN)
            )
            self.current = options.model_copy(update={"clean_share": clean_share})
            for group in self.optimiser.param_groups:
                for rate in ("max_lr", "initial_lr", "lr"):
                    group[rate] /= 2
            self._rewind()
            return
        self._keep_if_best(check)
        # While the budget still grows, the model has not yet been trained on the check's attack.
        at_full_budget = self.done - self.rewound > options.ramp
        steps = options.steps or 1
        if at_full_budget and check.gap_lower_bound > _OVERFITTED and steps < _MOST_STEPS:
            self.current = options.model_copy(update={"steps": min(_MOST_STEPS, 2 * steps)})
            if self.best is not check:
                self._rewind()

    def _keep_if_best(self, check: Check) -> None:
        """Keep the weights if they are best. Within the checks' error, later weights win."""
        if check.score >= self.record - check.error:
            self.record = max(self.record, check.score)
            self._keep(check, self.done - self.rewound)

    def _keep(self, check: Check, at: float) -> None:
        """Record the present weights as the best, at the share `at` of training."""
        self.best, self.best_at = check, at
        self.best_weights = copy.deepcopy(self.model.state_dict())

    def _rewind(self) -> None:
        """Go back to the best weights, and to the attacker's budget as it was then."""
        self.model.load_state_dict(self.best_weights, strict=False)
        self.optimiser.state.clear()
        self.recoveries += 1
        self.rewound = self.done - self.best_at

    def identity(self) -> tuple[Any, Any]:
        work = (self.options, self.data.train, self.held, self.data.bounds)
        return work, first_outputs(self.model, self.held)

    def state_dict(self) -> dict[str, Any]:
        assert self.first is not None
        guard = {
            "checks": [astuple(self.first), astuple(self.best)],
            "remedies": {"steps": self.current.steps, "clean_share": self.current.clean_share},
            **{name: getattr(self, name) for name in _CHECKPOINTED},
        }
        return {**super().state_dict(), "guard": guard}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        guard = state["guard"]
        self.first, self.best = (Check(*fields) for fields in guard["checks"])
        self.held = self.held.part(slice(self.best.samples))
        self.current = self.options.model_copy(update=guard["remedies"])
        for name in _CHECKPOINTED:
            setattr(self, name, guard[name])


_CHECKPOINTED = (
    "best_weights",
    "best_at",
    "record",
    "recoveries",
    "rewound",
    "checked_at",
    "check_seconds",
)
"""The attributes of the loop that a checkpoint holds as they are."""
