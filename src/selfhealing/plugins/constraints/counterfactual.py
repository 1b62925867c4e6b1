"""Counterfactual fairness, sample by sample (Chamon and Ribeiro, 2020)."""

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin
from selfhealing.api.requirements import Batch, Requirement, Task


class Counterfactual(Plugin):
    """KL(f(x) ‖ f(x′)) ≤ level for every sample x, where x′ has any other value in one column.

    Only that column changes: features that depend on it stay as they are.
    """

    level: Number = Field(ge=0)
    """The most that a prediction may change by, in nats."""
    column: str | tuple[NonNegativeInt, ...]
    """A table's column, or positions of features: one with two values, or a one-hot block."""
    per_sample: bool = True
    """With false, the level binds only the mean."""

    def requirement(self, task: Task) -> Requirement:
        if task.loss is not None:
            raise InputError("counterfactual needs class scores: leave the loss at its default")
        inputs = task.train.samples.take()[0]
        at = self._positions(task, inputs)
        options = inputs[:, at].unique(dim=0)
        if not 2 <= len(options) <= max(2, len(at) + 1):
            raise InputError(
                f"counterfactual needs a column of categories, but {self.column!r} has "
                f"{len(options):,} different values"
            )

        def divergence(batch: Batch) -> Tensor:
            changed = batch.inputs.repeat(len(options) + 1, 1, 1)
            changed[1:, :, at] = options.to(changed)[:, None]
            with batch.deployed():
                logs = batch.predict(changed.flatten(0, 1)).log_softmax(1)
            logs = logs.unflatten(0, changed.shape[:2])
            return torch.sum(logs[0].exp() * (logs[0] - logs[1:]), 2).amax(0)

        name = self.column if isinstance(self.column, str) else f"features {list(self.column)}"
        names = (f"KL on changing {name}",)
        return Requirement(names, self.level, divergence, per_sample=self.per_sample)

    def _positions(self, task: Task, inputs: Tensor) -> Tensor:
        if inputs.ndim != 2:
            raise InputError(f"counterfactual needs rows of features, not {(*inputs.shape[1:],)}")
        if not isinstance(self.column, str):
            if not self.column or max(self.column) >= inputs.shape[1]:
                raise InputError(f"column must list positions from 0 to {inputs.shape[1] - 1}")
            return torch.tensor(self.column)
        if not task.columns:
            raise InputError("these inputs have no column names: give positions, as column=[3]")
        sources = [name.partition("=")[0].casefold() for name in task.columns]
        found = [at for at, name in enumerate(sources) if name == self.column.casefold()]
        if not found:
            raise InputError(
                f"the model doesn't see a column {self.column!r}: check its spelling or, if it is "
                "the group, set group_is_feature = true"
            )
        return torch.tensor(found)
