"""One epoch of descent on the Lagrangian: on pooled data, or federated."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor, nn, optim

from selfhealing.api.errors import InputError
from selfhealing.api.requirements import Batch, Task
from selfhealing.harness.requirements.duals import Dual, weighted
from selfhealing.harness.requirements.settings import Training


@dataclass
class Stepper:
    settings: Training
    model: nn.Module
    task: Task
    duals: Sequence[Dual]
    optimiser: optim.Optimizer

    def __post_init__(self) -> None:
        self.peaks = [group["lr"] for group in self.optimiser.param_groups]
        known = self.task.train.labelled
        self.counted = None if known is None else known / known.float().mean()
        if self.settings.local_steps and len(self.task.groups) < 2:
            raise InputError("local_steps needs clients: give the data groups, or set `clients`")
        if self.settings.local_steps and any(d.requirement.per_sample for d in self.duals):
            raise InputError("local_steps can't be used with a per-sample requirement")

    def epoch(self, number: int) -> None:
        settings, size = self.settings, len(self.task.train)
        per_step = settings.batch_for(self.task)
        if settings.local_steps:
            per_step *= settings.local_steps * len(self.task.groups)
        steps = max(1, min(ceil(size / per_step), size // 2))
        self.model.train()
        for step, rows in enumerate(torch.randperm(size).tensor_split(steps)):
            done = (number + (step + 0.5) / steps) / settings.epochs
            self.set_rate(settings.rate_at(done))
            if settings.local_steps:
                self._round(rows, done, settings.local_steps)
            else:
                self._step(rows, done, None)

    def set_rate(self, share: float) -> None:
        for group, peak in zip(self.optimiser.param_groups, self.peaks, strict=True):
            group["lr"] = peak * share

    def _weights(self, slacks: Sequence[Tensor], rows: Tensor, done: float) -> list[Tensor]:
        """Move the multipliers. Their steps shrink with the weights', or they would run ahead."""
        fresh = max(0.1, len(rows) / len(self.task.train))
        pace = self.settings.rate_at(max(done, 0.05)) ** 0.5
        found = []
        for dual, slack in zip(self.duals, slacks, strict=True):
            if not dual.requirement.per_sample:
                dual.recent = dual.recent.lerp(slack, fresh)
            found.append(self.settings.weights(dual, slack, rows, pace))
        return found

    def _step(self, rows: Tensor, done: float, weights: list[Tensor] | None) -> list[Tensor]:
        """Descend with `weights`, or with those that this batch leads to. Returns its slacks."""
        slacks: list[Tensor] = []

        def lagrangian() -> float:  # L-BFGS calls this many times, and the multipliers move once
            nonlocal weights
            batch = Batch(self.model, self.task, self.task.train, rows, min(done, 1.0))
            losses = batch.losses
            total = (
                losses if self.counted is None else losses * self.counted[rows].to(losses)
            ).mean()
            pairs = [dual.terms(batch) for dual in self.duals]
            slacks[:] = [slack for _, slack in pairs]
            weights = self._weights(slacks, rows, done) if weights is None else weights
            for (terms, _), weight in zip(pairs, weights, strict=True):
                total = total + weighted(terms, weight)
            self.optimiser.zero_grad()
            total.backward()
            self._check_gradients(total, weights)
            return float(total.detach())

        self.optimiser.step(lagrangian)
        return slacks

    def _check_gradients(self, total: Tensor, weights: Sequence[Tensor]) -> None:
        """A finite value with an infinite slope, such as √x at 0, is no fault of the rates."""
        slopes = [each.grad.sum() for each in self.model.parameters() if each.grad is not None]
        if total.isfinite() and not torch.stack(slopes).isfinite().all():
            pairs = zip(self.duals, weights, strict=True)
            names = [dual.requirement.names[0] for dual, each in pairs if each.any()]
            raise InputError(f"the gradient of {' or '.join([*names, 'the loss'])} is not finite")

    def _round(self, rows: Tensor, done: float, local_steps: int) -> None:
        """Clients descend alone from the shared weights. The server sees weights and means."""
        groups = self.task.train.groups
        assert groups is not None
        live = {k: v for k, v in self.model.state_dict().items() if v.is_floating_point()}
        shared = {name: each.clone() for name, each in live.items()}
        average = {name: torch.zeros_like(each) for name, each in live.items()}
        weights = [self.settings.weights(d, d.recent, rows, 0.0) for d in self.duals]
        totals = [torch.zeros_like(dual.recent) for dual in self.duals]
        for client in groups[rows].unique():
            own = rows[groups[rows] == client]
            self.model.load_state_dict(shared, strict=False)
            self.optimiser.state.clear()
            for some in own.tensor_split(max(1, min(local_steps, len(own) // 2))):
                for total, slack in zip(totals, self._step(some, done, weights), strict=True):
                    total += slack * len(some) / len(rows)
            for name, each in live.items():
                average[name] += each * (len(own) / len(rows))
        self.model.load_state_dict(average, strict=False)
        self._weights(totals, rows, done)
