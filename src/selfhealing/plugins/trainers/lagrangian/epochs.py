"""Training under requirements: a check after each epoch, and the choice of the epoch to keep."""

from collections.abc import Sequence
from math import ceil, inf
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfhealing._internal.torch.batches import first_outputs
from selfhealing._internal.torch.fast import channels_last
from selfhealing._internal.torch.state import seed_all, seeded
from selfhealing.api.measurement import Margins, TrainingHistory, measured
from selfhealing.api.requirements import Requirement, Task
from selfhealing.plugins.trainers.lagrangian.multipliers import PROXY_MARGIN, Multipliers
from selfhealing.plugins.trainers.lagrangian.options import LagrangianOptions
from selfhealing.plugins.trainers.lagrangian.steps import LagrangianStep
from selfhealing.plugins.trainers.loop import TrainingLoop

_ADAPTATIONS = 20
"""How often the multipliers' rates adapt in all: seldom enough for each change to show."""
_KEPT_MARGIN = 0.75
"""An epoch that keeps this share of its margin for the sampling error needs no overtime."""
_LEAST_PRICE = 0.1
"""The share of the loss that it is worth, at least, to close a gap as large as the level."""
_FAR = 1e100
"""Stands in for an infinite margin, whose product with a rate of 0 would be NaN."""
_SAVED = ("losses", "accuracies", "slacks", "multipliers", "kept", "violation")


class LagrangianLoop(TrainingLoop):
    remedy = "lower learning_rate or dual_rate"

    def __init__(
        self,
        options: LagrangianOptions,
        model: nn.Module,
        task: Task,
        requirements: Sequence[Requirement],
        margins: Margins,
    ) -> None:
        super().__init__(model, options.optimiser_for(model, task), options.epochs)
        self.options, self.task, self.requirements = options, task, requirements
        self.margins, self.kept_excess = margins, list[float]()
        self.peak_rates = [group["lr"] for group in self.optimiser.param_groups]
        self.seed = int(torch.randint(2**31, ()))
        self.multipliers = [
            Multipliers(each, task.train, options.start(at)) for at, each in enumerate(requirements)
        ]
        checked = task.train
        if options.checked is not None and options.checked < len(checked):
            checked = checked.take(torch.randperm(len(checked))[: options.checked])
        self.history, self.kept_weights = (
            TrainingHistory(checked, selected=options.selects),
            dict[str, Tensor](),
        )
        self.descend = LagrangianStep(options, model, task, self.multipliers, self.optimiser)

    def fit(self) -> TrainingHistory:
        """Train, and leave the model with the weights of the epoch that was kept."""
        try:
            with seeded(self.seed), channels_last(self.model, self.task.train.samples, unpack=True):
                self.run()
        finally:
            self._set_rate(1.0)
        self.model.load_state_dict(self.kept_weights)
        for each in self.multipliers:
            columns = each.values.movedim(-1, 0)
            self.history.final += columns
            self.history.relaxations += [float(self.options.relaxation(c).mean()) for c in columns]
        return self.history

    def identity(self) -> tuple[Any, Any]:
        task = self.task
        work = (self.options, task.loss, vars(task.train), task.bounds, task.classes, task.groups)
        return (work, self.margins), first_outputs(self.model, task.train.samples, unpack=True)

    def continues(self) -> bool:
        """Iterates hover around a level, so one that ends just outside is given a lower aim."""
        if self.epoch < self.epochs:
            return True
        overtime = ceil(self.options.overtime * self.epochs) * self.options.selects
        excesses = self._excesses(_KEPT_MARGIN)
        for each, excess in zip(self.multipliers, excesses, strict=True):
            jump = (
                PROXY_MARGIN * each.requirement.unit * (excess > 0) * bool(each.requirement.judged)
            )
            each.margin = (each.margin + excess + jump).clamp(max=each.requirement.unit / 2)
        return self.epoch < self.epochs + overtime and any(each.any() for each in excesses)

    def draw_batches(self) -> list[Tensor]:
        seed_all(self.seed + self.epoch)
        size, per_step = len(self.task.train), self.options.batch_for(self.task)
        if self.options.local_steps:
            per_step *= self.options.local_steps * len(self.task.groups)
        steps = max(1, min(ceil(size / per_step), size // 2))
        return list(torch.randperm(size).tensor_split(steps))

    def step(self, rows: Tensor) -> Tensor:
        self._set_rate(self.options.rate_at(self.done))
        return self.descend(rows, self.done)

    def finish_epoch(self) -> None:
        history = self.history
        found = measured(self.model, self.task, history.checked, self.requirements)
        losses, weights = found.losses, history.checked.weights
        if found.right is not None:
            losses = losses + self.options.error_weight * ~found.right
            history.accuracies.append(float(found.right.sum()) / max(1, len(found.right)))
        loss = losses.sum() / max(1, len(losses))
        loss = loss if weights is None else losses @ weights / weights.sum()
        self._check(loss)
        history.losses.append(float(loss))
        slacks = [each.values - each.requirement.level for each in found.readings]
        history.slacks.append([x for each in slacks for x in each.tolist()])
        history.multipliers.append([x for each in self.multipliers for x in each.mean.tolist()])
        for each, reading in zip(self.multipliers, found.readings, strict=True):
            each.baseline = reading.means
            if self.margins is not None:
                each.tightening = self.margins(reading).clamp(min=-_FAR)
        self._adapt_rates()
        self._keep_if_best()

    def state_dict(self) -> dict[str, Any]:
        return {
            **super().state_dict(),
            "multipliers": [each.state_dict() for each in self.multipliers],
            "history": {name: getattr(self.history, name) for name in _SAVED},
            "kept": [self.kept_weights, self.kept_excess],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for each, saved in zip(self.multipliers, state["multipliers"], strict=True):
            vars(each).update(saved)
        vars(self.history).update(state["history"])
        self.kept_weights, self.kept_excess = state["kept"]

    def _set_rate(self, share: float) -> None:
        for group, peak in zip(self.optimiser.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * share

    def _slacks(self, epoch: int) -> Sequence[Tensor]:
        """A check's slacks, by requirement."""
        slacks = torch.tensor(self.history.slacks[epoch], dtype=torch.float64)
        return slacks.split([len(each.names) for each in self.requirements]) if len(slacks) else ()

    def _excesses(self, share: float) -> list[Tensor]:
        """How far the last check was over the levels, less this `share` of their tightening."""
        found = []
        for slack, each in zip(self._slacks(-1), self.multipliers, strict=True):
            slack = slack + each.tightening.minimum(share * each.tightening)
            found.append(slack.where(slack > self.options.tolerance, 0))
        return found

    def _keep_if_best(self) -> None:
        """The least violation of the stated levels wins, and then the least loss.

        A tightened level is only an aim, so to miss it adds to the loss, at a price above the
        multiplier. Otherwise an early epoch that predicts one class would beat every good one.
        """
        history, units = self.history, [each.unit for each in self.requirements]
        pairs = zip(self._excesses(0), units, strict=True)
        violation = max((float(over.max()) / unit for over, unit in pairs), default=0.0)
        loss, kept_loss = history.losses[-1], history.losses[history.kept - 1]
        excess = [x for each in self._excesses(1) for x in each.tolist()] if self.margins else []
        if excess and self.kept_excess:
            floors = [_LEAST_PRICE * abs(loss) / r.unit for r in self.requirements for _ in r.names]
            prices = 2 * np.array(history.multipliers[-1]) + floors
            loss += float(prices @ (np.array(excess) - self.kept_excess))
        # An iterate can gain λ·tolerance by lying just outside. A later one that close wins.
        allowance = self.options.tolerance * (1 + sum(history.multipliers[-1]))
        best = (history.violation if history.kept else inf, kept_loss + allowance)
        if (violation, loss) <= best or not self.options.selects:
            history.kept, history.violation = len(history.losses), violation
            state, self.kept_excess = self.model.state_dict().items(), excess
            self.kept_weights = {name: each.to("cpu", copy=True) for name, each in state}

    def _adapt_rates(self) -> None:
        checks, gap = len(self.history.slacks), max(1, self.epochs // _ADAPTATIONS)
        if checks > gap and checks % gap == 0:
            pairs = zip(self.multipliers, self._slacks(-1 - gap), self._slacks(-1), strict=True)
            for each, before, now in pairs:
                aim = self.options.relaxation(each.values) - each.inset
                aim = aim.amax(0) if each.requirement.per_sample else aim
                each.adapt(before - aim, now - aim)
