"""The training loop: epochs, a check after each, and the choice of the iterate to return."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import ceil, inf, isfinite
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing.api.errors import InputError
from selfhealing.api.progress import track
from selfhealing.api.requirements import Batch, Requirement, Task
from selfhealing.harness.guard import in_eval_mode, seeded
from selfhealing.harness.requirements import checkpoint
from selfhealing.harness.requirements.duals import STATE, Dual
from selfhealing.harness.requirements.measure import Measurement, measured
from selfhealing.harness.requirements.settings import Training
from selfhealing.harness.requirements.steps import Stepper


@dataclass
class Progress:
    """An entry for each epoch so far, and the best iterate among them."""

    losses: list[float] = field(default_factory=list)
    slacks: list[list[float]] = field(default_factory=list)
    """Each constraint's value − level."""
    multipliers: list[list[float]] = field(default_factory=list)
    chosen: int = 0
    """The epoch whose weights are returned, counted from 1."""
    violation: float = inf
    """Its largest, as a share of the level."""
    weights: dict[str, Tensor] = field(default_factory=dict)


def _fastest(model: nn.Module, task: Task) -> Task:
    faster = replace(task, channels_last=True)
    try:
        with torch.no_grad(), in_eval_mode(model):
            batch = Batch(model, faster, task.train, torch.arange(min(2, len(task.train))))
            batch.predict(batch.inputs)
    except RuntimeError:  # no images, or a `view` that needs the plain layout
        return task
    return faster


class Descent:
    def __init__(
        self, settings: Training, model: nn.Module, task: Task, requirements: Sequence[Requirement]
    ) -> None:
        self.settings, self.model, self.task = settings, model, _fastest(model, task)
        self.requirements, self.progress = requirements, Progress()
        self.seed = int(torch.randint(2**31, ()))
        self.duals = [
            Dual.start(each, task.train, settings.start(at)) for at, each in enumerate(requirements)
        ]
        self.checked = task.train
        if settings.checked is not None and settings.checked < len(task.train):
            self.checked = task.train.take(torch.randperm(len(task.train))[: settings.checked])

    def run(self, path: Path | None = None) -> None:
        """Train in place. With `path`, save there after each epoch, and go on from it."""
        settings, optimiser = self.settings, self.settings.optimiser_for(self.model, self.task)
        stepper = Stepper(settings, self.model, self.task, self.duals, optimiser)
        key = f"{checkpoint.identity(settings, self.model, self.task)} {self.seed}" if path else ""
        if path is not None and path.exists():
            self._restore(checkpoint.load(path, key), optimiser)
        most = settings.epochs + ceil(settings.overtime * settings.epochs) * settings.selects
        try:
            for epoch in track(range(len(self.progress.losses), most), "Training"):
                if epoch >= settings.epochs and not self._aim_further_in():
                    break
                with seeded(self.seed + epoch):
                    stepper.epoch(epoch)
                self._note(measured(self.model, self.task, self.checked, self.requirements))
                if path is not None:
                    checkpoint.save(path, key, self._state(optimiser))
        finally:
            stepper.set_rate(1.0)
        self.model.load_state_dict(self.progress.weights)
        self.model.eval().zero_grad()

    def warn_if_unmet(self) -> None:
        if self.settings.selects and self.progress.violation > 0:
            names = [name for each in self.requirements for name in each.names]
            slacks = self.progress.slacks[self.progress.chosen - 1]
            slack, name = max(zip(slacks, names, strict=True))
            warnings.warn(f"not met: the {name} is {slack:.3g} over its level", stacklevel=2)

    def _split(self, epoch: int) -> list[Tensor]:
        """A check's slacks, by requirement."""
        slacks = iter(self.progress.slacks[epoch])
        found = ([next(slacks) for _ in each.names] for each in self.requirements)
        return [torch.tensor(each, dtype=torch.float64) for each in found]

    def _excesses(self) -> list[Tensor]:
        """The last check's slacks where they are over the tolerance, and otherwise 0."""
        return [each.where(each > self.settings.tolerance, 0) for each in self._split(-1)]

    def _aim_further_in(self) -> bool:
        """Iterates hover around a level, so one that ends just outside is given a lower aim."""
        excesses = self._excesses()
        for dual, excess in zip(self.duals, excesses, strict=True):
            jump = 0.02 * dual.unit * (excess > 0) * (dual.requirement.judged is not None)
            dual.margin = (dual.margin + excess + jump).clamp(max=dual.unit / 2)
        return any(each.any() for each in excesses)

    def _note(self, found: Measurement) -> None:
        progress, loss = self.progress, float(found.losses.sum()) / max(1, len(found.losses))
        if not isfinite(loss):
            epoch = len(progress.losses) + 1
            raise InputError(
                f"training diverged in epoch {epoch}: lower learning_rate or dual_rate"
            )
        progress.losses.append(loss)
        slacks = [each.values - each.requirement.level for each in found.readings]
        progress.slacks.append([x for each in slacks for x in each.tolist()])
        progress.multipliers.append([x for dual in self.duals for x in dual.mean.tolist()])
        for dual, reading in zip(self.duals, found.readings, strict=True):
            dual.centre = reading.samples.mean(0)
        self._adapt()
        pairs = zip(self._excesses(), self.duals, strict=True)
        violation = max((float(over.max()) / dual.unit for over, dual in pairs), default=0.0)
        # An iterate can gain λ·tolerance by lying just outside. A later one that close wins.
        allowance = self.settings.tolerance * (1 + sum(progress.multipliers[-1]))
        best = (progress.violation, progress.losses[progress.chosen - 1] + allowance)
        if not self.settings.selects or (violation, loss) <= best:
            progress.chosen, progress.violation = len(progress.losses), violation
            progress.weights = {k: v.detach().clone() for k, v in self.model.state_dict().items()}

    def _adapt(self) -> None:
        """About twenty times in all, so that a change has time to show."""
        slacks, gap = self.progress.slacks, max(1, self.settings.epochs // 20)
        if len(slacks) > gap and len(slacks) % gap == 0:
            pairs = zip(self.duals, self._split(-1 - gap), self._split(-1), strict=True)
            for dual, before, now in pairs:
                aim = self.settings.relaxation(dual.multipliers) - dual.margin
                aim = aim.amax(0) if dual.requirement.per_sample else aim
                dual.adapt(before - aim, now - aim)

    def _state(self, optimiser: torch.optim.Optimizer) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimiser": optimiser.state_dict(),
            "duals": [{name: getattr(dual, name) for name in STATE} for dual in self.duals],
            "progress": vars(self.progress),
        }

    def _restore(self, state: dict[str, Any], optimiser: torch.optim.Optimizer) -> None:
        self.model.load_state_dict(state["model"])
        optimiser.load_state_dict(state["optimiser"])
        for dual, saved in zip(self.duals, state["duals"], strict=True):
            vars(dual).update(saved)
        self.progress = Progress(**state["progress"])
