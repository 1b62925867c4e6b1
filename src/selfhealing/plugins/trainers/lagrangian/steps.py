"""One step of descent on the Lagrangian: on pooled data, or as a federated round."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn, optim

from selfhealing.api.errors import InputError
from selfhealing.api.requirements import Batch, Task
from selfhealing.api.scores import class_scores, margin
from selfhealing.plugins.trainers.lagrangian.dual import Dual, penalised
from selfhealing.plugins.trainers.lagrangian.multipliers import Multipliers, like
from selfhealing.plugins.trainers.lagrangian.options import WARM_UP, LagrangianOptions

_ERROR_SLOPE = 3.0
"""Per logit. Cross-entropy fixes the scale of the logits, so they need no other."""


@dataclass
class LagrangianStep:
    options: LagrangianOptions
    model: nn.Module
    task: Task
    multipliers: Sequence[Multipliers]
    optimiser: optim.Optimizer

    def __post_init__(self) -> None:
        self.dual = Dual(self.options, self.multipliers)
        known, weights = self.task.train.labelled, self.task.train.weights
        weights = weights if known is None else known.float()
        self.counted = None if weights is None else weights / weights.mean()
        if self.options.error_weight and (self.task.loss or self.task.train.labels.ndim != 1):
            raise InputError("error_weight needs one class for each sample, and the default loss")
        if self.options.local_steps and len(self.task.groups) < 2:
            raise InputError("local_steps needs clients: give the data groups, or set `clients`")
        if self.options.local_steps and any(m.requirement.per_sample for m in self.multipliers):
            raise InputError("local_steps can't be used with a per-sample requirement")

    def __call__(self, rows: Tensor, done: float) -> Tensor:
        """Move the weights and the multipliers, and return the loss."""
        if self.options.local_steps:
            return self._round(rows, done, self.options.local_steps)
        return self._descend(rows, done, None)[0]

    def _ascend(self, slacks: Sequence[Tensor], rows: Tensor, done: float) -> list[Tensor]:
        """Move the multipliers. Their steps shrink with the weights', or they would run ahead."""
        decay = self.options.rate_at(max(done, WARM_UP)) ** 0.5
        return self.dual.ascend(slacks, rows, len(rows) / len(self.task.train), decay)

    def _descend(
        self, rows: Tensor, done: float, weights: list[Tensor] | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Step with `weights`, or with those that this batch leads to. Gives loss and slacks."""
        loss, slacks = torch.zeros(()), list[Tensor]()

        def lagrangian() -> float:  # L-BFGS calls this many times, and the multipliers move once
            nonlocal loss, slacks, weights
            batch = Batch(self.model, self.task, self.task.train, rows, min(done, 1.0))
            losses = batch.losses
            if self.options.error_weight:
                wrong = (_ERROR_SLOPE * margin(class_scores(batch.scores), batch.labels)).sigmoid()
                losses = losses + self.options.error_weight * wrong
            losses = losses if self.counted is None else losses * like(self.counted[rows], losses)
            loss, measured = losses.mean(), [each.terms(batch) for each in self.multipliers]
            slacks = [own.slack for own in measured]
            weights = self._ascend(slacks, rows, done) if weights is None else weights
            total = penalised(loss, [own.terms for own in measured], weights)
            self.optimiser.zero_grad()
            total.backward()
            self._check_gradients(total, weights)
            return float(total.detach())

        self.optimiser.step(lagrangian)
        return loss.detach(), slacks

    def _check_gradients(self, total: Tensor, weights: Sequence[Tensor]) -> None:
        """A finite value with an infinite slope, such as √x at 0, is no fault of the rates."""
        slopes = [each.grad.sum() for each in self.model.parameters() if each.grad is not None]
        if not torch.stack(slopes).isfinite().all() and total.isfinite():
            pairs = zip(self.multipliers, weights, strict=True)
            names = [each.requirement.names[0] for each, weight in pairs if weight.any()]
            raise InputError(f"the gradient of {' or '.join([*names, 'the loss'])} is not finite")

    def _round(self, rows: Tensor, done: float, local_steps: int) -> Tensor:
        """Clients descend alone from the shared weights. The server sees weights and means."""
        groups = self.task.train.groups
        assert groups is not None
        live = {k: v for k, v in self.model.state_dict().items() if v.is_floating_point()}
        shared = {name: each.clone() for name, each in live.items()}
        average = {name: torch.zeros_like(each) for name, each in live.items()}
        weights = self.dual.standing_weights(rows)
        totals, losses = [torch.zeros_like(each.mean_slack) for each in self.multipliers], []
        for client in groups[rows].unique():
            own = rows[groups[rows] == client]
            self.model.load_state_dict(shared, strict=False)
            self.optimiser.state.clear()
            for some in own.tensor_split(max(1, min(local_steps, len(own) // 2))):
                loss, slacks = self._descend(some, done, weights)
                losses.append(loss)
                for total, slack in zip(totals, slacks, strict=True):
                    total += slack * len(some) / len(rows)
            for name, each in live.items():
                average[name] += each * (len(own) / len(rows))
        self.model.load_state_dict(average, strict=False)
        self._ascend(totals, rows, done)
        return torch.stack(losses).mean()
