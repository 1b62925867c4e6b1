"""The protocols of user dynamics, and of the policies that choose a model for each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Protocol, runtime_checkable

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from selfhealing.api.classifier import Classifier
from selfhealing.api.options import Number, Options
from selfhealing.api.table import TableRows

Probability = Annotated[Number, Field(ge=0, le=1)]


class Influx(Options):
    """Users who join at a set time, whatever the model does."""

    step: PositiveInt
    """The first step at which they take part."""
    group: str = Field(coerce_numbers_to_str=True)
    share: Probability = 1.0
    """The chance that each absent member of the group joins."""


@dataclass(frozen=True)
class State:
    """Every user in several episodes at once. Both tensors are (episodes, users)."""

    present: Tensor
    memory: Tensor
    """An integer for the dynamics' own use, which is 0 when a user starts or joins by influx."""


@runtime_checkable
class Dynamics(Protocol):
    @property
    def influx(self) -> Sequence[Influx]:
        """The schedule of arrivals, which the simulator applies after `step`."""

    def step(self, state: State, right: Tensor, groups: Tensor, random: torch.Generator) -> State:
        """Who takes part next. `right` is (episodes, users), and false for absent users."""


@dataclass(frozen=True)
class DynamicsFit:
    """Dynamics whose constants were estimated from data."""

    dynamics: Dynamics
    resamples: Sequence[Dynamics]
    """The same dynamics, with other constants that the data allow."""
    accuracies: tuple[float, float]
    """The lowest and highest accuracy of a group in the data."""
    dispersion: float
    """The variance of the data about the fit, as a multiple of what chance would give."""
    by_group: Mapping[str, "DynamicsFit"] = field(default_factory=dict)
    """Each group's own fit, by name, if the groups differ. Those are then what is simulated."""
    start: Mapping[str, float] = field(default_factory=dict)
    """Each group's density at the start of the data."""


@runtime_checkable
class FittedDynamics(Protocol):
    """Dynamics that are estimated before a run, whose report then shows their uncertainty."""

    def fit(self) -> DynamicsFit:
        """Read the data and estimate the constants."""


@dataclass(frozen=True)
class Observation:
    """All that a policy learns of one step."""

    users: TableRows
    """Those who take part now, in at least one episode. The usual users' ids count from 0."""
    present: Tensor
    """(episodes, len(users)): in which episodes each does."""
    densities: Tensor
    """(episodes, groups): the share λ of each group that takes part."""


class Simulator(Protocol):
    """A population under some dynamics, for a limited number of steps."""

    horizon: int
    """Steps in an episode."""
    sizes: Tensor
    """The number of users in each group, absent ones included."""
    influx: Tensor
    """(horizon, groups): the share of absent users who are due to join after each step."""

    @property
    def episodes_left(self) -> int:
        """How many more whole episodes the budget pays for."""

    def reset(self, episodes: int, fresh: bool = False) -> Observation:
        """Start this many episodes side by side.

        With `fresh`, they are among another draw of as many users, as far as the table has others.
        The ids of such users come after those of the usual ones.
        """

    def step(self, predictions: Tensor) -> Observation:
        """Serve the last observation's users: classes shaped (users,) or (episodes, users)."""


@dataclass(frozen=True)
class Plan:
    """A model for each step."""

    weights: Tensor
    """(horizon, size), for the `Classifier` that the policy was given."""
    forecast: Tensor | None = None
    """(horizon + 1, groups): the densities that the policy expects, if it models them."""


@runtime_checkable
class Policy(Protocol):
    def fit(self, simulator: Simulator, classifier: Classifier) -> Plan:
        """Learn from the simulator. The caller seeds torch's global generator."""


def floored(densities: Tensor, sizes: Tensor) -> Tensor:
    """Densities (..., groups), with an empty group counted as half a user to keep logs finite."""
    return densities.maximum(0.5 / sizes)


def density_loss(densities: Tensor, sizes: Tensor) -> Tensor:
    """The mean over groups of −log λ."""
    return floored(densities, sizes).reciprocal().log().mean(-1)


def piecewise_linear(at: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """`numpy.interp` with gradients: level beyond the first and last of the rising `knots`."""
    if len(knots) == 1:
        return values.expand_as(at)
    upper = torch.bucketize(at.detach().contiguous(), knots).clamp(1, len(knots) - 1)
    share = (at - knots[upper - 1]) / (knots[upper] - knots[upper - 1])
    return torch.lerp(values[upper - 1], values[upper], share.clamp(0, 1))


def membership(groups: Tensor, count: int) -> Tensor:
    """(count, users): 1 where a user belongs to a group, so that a product sums over groups."""
    return (groups == torch.arange(count)[:, None]).float()
