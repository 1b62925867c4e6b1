"""Three ways to weigh requirements against the loss: learnt, relaxed and fixed multipliers."""

import warnings
from typing import Annotated, ClassVar

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from selfhealing._internal.registry.constraints import Constraints
from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.measurement import ConstrainedTask, TrainingHistory
from selfhealing.api.options import Number
from selfhealing.api.requirements import Constraint, Task
from selfhealing.plugins.trainers.lagrangian.epochs import LagrangianLoop
from selfhealing.plugins.trainers.lagrangian.multipliers import Multipliers
from selfhealing.plugins.trainers.lagrangian.options import LagrangianOptions

_WORST_SLACK = 10
"""In levels: one sample that is further out than this would swamp its batch's gradient."""


class Constrained(LagrangianOptions):
    """A trainer that takes requirements."""

    requirements: Constraints = ()
    """Constraints by name and options, or plain functions that must be at most 0."""

    @field_validator("requirements")
    @classmethod
    def _distinct(cls, given: tuple[Constraint, ...]) -> tuple[Constraint, ...]:
        if any(each in given[:at] for at, each in enumerate(given)):
            raise InputError("a requirement is listed twice")
        return given

    def train(self, model: nn.Module, data: ConstrainedTask | Splits) -> TrainingHistory:
        if isinstance(data, ConstrainedTask):
            margins = data.margins if self.selects else None
            return LagrangianLoop(self, model, data.task, data.requirements, margins).fit()
        if not self.requirements:
            raise InputError(
                "this trainer needs `requirements`: see selfhealing plugins constraint"
            )
        task = Task.of(data)
        requirements = [each.requirement(task) for each in self.requirements]
        history = self.train(model, ConstrainedTask(task, requirements))
        if self.selects and history.violation > 0:
            names = [name for each in requirements for name in each.names]
            slack, name = max(zip(history.slacks[history.kept - 1], names, strict=True))
            warnings.warn(
                f"not met: the {name} is {slack:.3g} over its level in epoch {history.kept} of "
                f"{len(history.losses)}, which came nearest and was kept",
                stacklevel=2,
            )
        return history


class PrimalDual(Constrained):
    """Descent on the Lagrangian in the weights, and ascent in the multipliers:

        λ ← [λ + η·(value − level)]₊

    The weights are trained with λ + damping·η·(recent value − level), which stops the two from
    circling each other and leaves the solution where it is.

    With `damping=0, adaptive=False` it is Cooper's plain ascent.
    """

    selects: ClassVar[bool] = True

    dual_rate: Number = Field(default=0.05, ge=0)
    """η, for a constraint on a mean. It is applied at every step."""
    sample_rate: Number = Field(default=0.05, ge=0)
    """η for per-sample multipliers, which move once an epoch, for a violation of one level."""
    damping: Number = Field(default=20.0, ge=0)
    """With 0 this is plain gradient ascent."""
    adaptive: bool = True
    """Raise η for a constraint whose distance from its level isn't closing."""
    initial: Number = Field(default=0.0, ge=0)
    """The multipliers' first value."""

    def start(self, index: int) -> float:
        return self.initial

    def weights(
        self, multipliers: Multipliers, slack: Tensor, rows: Tensor, decay: float
    ) -> Tensor:
        values, margin = multipliers.values, multipliers.inset
        factor = multipliers.rate_factor if self.adaptive else torch.ones_like(margin)
        # The damping term grows more slowly than the rate, or it would make the weights oscillate.
        if multipliers.requirement.per_sample:
            slack = (slack + margin).clamp(max=_WORST_SLACK * multipliers.requirement.unit)
            rate = factor * self.sample_rate / multipliers.requirement.unit
            values[rows] = moved = self._ascended(values[rows], slack, rate)
            return self._ascended(moved, slack, rate * self.damping / factor**0.25)
        rate = self.dual_rate * multipliers.requirement.rate * multipliers.group_factor
        moved = multipliers.capped(self._ascended(values, slack + margin, rate * factor * decay))
        multipliers.values, pull = moved, rate * self.damping * factor.sqrt()
        return multipliers.capped(self._ascended(moved, multipliers.mean_slack + margin, pull))

    def _ascended(self, multipliers: Tensor, slack: Tensor, rate: Tensor) -> Tensor:
        return (multipliers + rate * slack).clamp(min=0)


class Resilient(PrimalDual):
    """Each level rises by r at a cost h(r) = cost·r²/2 (Hounie et al., 2023).

    At the equilibrium h′(r) = λ, so r = λ / cost. The ascent step is implicit in r, which keeps
    it stable for any cost.
    """

    selects: ClassVar[bool] = False

    cost: Number = Field(default=10.0, gt=0)
    """The price of relaxing. As it grows, this becomes `primal-dual`."""

    def relaxation(self, multipliers: Tensor) -> Tensor:
        return multipliers / self.cost

    def _ascended(self, multipliers: Tensor, slack: Tensor, rate: Tensor) -> Tensor:
        return super()._ascended(multipliers, slack, rate) / (1 + rate / self.cost)


class Penalty(Constrained):
    """loss + weight·value, whatever the level. A disparity counts only while it is positive."""

    weight: Annotated[Number, Field(ge=0)] | tuple[Annotated[Number, Field(ge=0)], ...] = 1.0
    """One weight for all requirements, or one for each."""

    def start(self, index: int) -> float:
        if not isinstance(self.weight, tuple):
            return self.weight
        if len(self.weight) != len(self.requirements):
            raise InputError(f"give one weight, or one for each of {len(self.requirements)}")
        return self.weight[index]

    def weights(
        self, multipliers: Multipliers, slack: Tensor, rows: Tensor, decay: float
    ) -> Tensor:
        if multipliers.contrast is None:
            return multipliers.mean
        positive = multipliers.mean_slack + multipliers.requirement.level > 0
        return multipliers.capped(multipliers.mean * positive)
