"""Three ways to weigh requirements against the loss: learnt, relaxed and fixed multipliers."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import torch
from pydantic import BeforeValidator, Field, field_validator
from torch import Tensor, nn

from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number
from selfhealing.api.requirements import Constraint, Task
from selfhealing.harness.registry import Built
from selfhealing.harness.requirements.descent import Descent
from selfhealing.harness.requirements.duals import Dual
from selfhealing.harness.requirements.settings import Training


def _function(spec: Any) -> Any:
    if isinstance(spec, Mapping) and "function" in spec:
        return {"name": "function", **spec}
    plain = callable(spec) and not isinstance(spec, Constraint | type)
    return {"name": "function", "function": spec} if plain else spec


def listed(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


Constraints = Annotated[
    tuple[Annotated[Constraint, Built("constraint"), BeforeValidator(_function)], ...],
    BeforeValidator(listed),
]


class Constrained(Training):
    """A trainer that takes requirements."""

    requirements: Constraints = ()
    """Constraints by name and options, or plain functions that must be at most 0."""

    @field_validator("requirements")
    @classmethod
    def _distinct(cls, given: tuple[Constraint, ...]) -> tuple[Constraint, ...]:
        if any(each in given[:at] for at, each in enumerate(given)):
            raise InputError("a requirement is listed twice")
        return given

    def descent(self, model: nn.Module, task: Task) -> Descent:
        return Descent(self, model, task, [each.requirement(task) for each in self.requirements])

    def train(self, model: nn.Module, data: Splits) -> None:
        if not self.requirements:
            raise InputError(
                "this trainer needs `requirements`: see selfhealing plugins constraint"
            )
        descent = self.descent(model, Task.of(data))
        descent.run()
        descent.warn_if_unmet()


class PrimalDual(Constrained):
    """Descent on the Lagrangian in the weights, and ascent in the multipliers:

        λ ← [λ + η·(value − level)]₊

    The weights are trained with λ + damping·η·(recent value − level), which stops the two from
    circling each other and leaves the solution where it is.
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

    def weights(self, dual: Dual, slack: Tensor, rows: Tensor, pace: float) -> Tensor:
        gain = dual.gain if self.adaptive else torch.ones_like(dual.gain)
        if dual.requirement.per_sample:
            slack = (slack + dual.margin).clamp(max=10 * dual.unit)
            rate = gain * self.sample_rate / dual.unit
            dual.multipliers[rows] = moved = self._ascended(dual.multipliers[rows], slack, rate)
            return self._ascended(moved, slack, rate * self.damping / gain**0.25)
        rate = self.dual_rate * dual.pace
        pull = rate * self.damping * gain.sqrt()
        moved = self._ascended(dual.multipliers, slack + dual.margin, rate * gain * pace)
        dual.multipliers = dual.capped(moved)
        return dual.capped(self._ascended(dual.multipliers, dual.recent + dual.margin, pull))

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

    def weights(self, dual: Dual, slack: Tensor, rows: Tensor, pace: float) -> Tensor:
        if dual.coefficients is None:
            return dual.mean
        return dual.capped(dual.mean * (dual.recent + dual.requirement.level > 0))
