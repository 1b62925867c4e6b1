"""From dynamics that were fitted to a log, to the groups of the table that is simulated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from selfhealing._internal.tables.encoding import folded
from selfhealing.api.errors import InputError
from selfhealing.api.retention import Dynamics, DynamicsFit, Influx, State
from selfhealing.harness.core.wording import listed


@dataclass(frozen=True)
class ByGroup:
    """Dynamics under which each group's users follow their own constants."""

    each: tuple[Dynamics, ...]
    """In the order of the table's groups."""

    @property
    def influx(self) -> Sequence[Influx]:
        return self.each[0].influx

    def step(self, state: State, right: Tensor, groups: Tensor, random: torch.Generator) -> State:
        present, memory = state.present.clone(), state.memory.clone()
        for number, dynamics in enumerate(self.each):
            users = groups == number
            before = State(state.present[:, users], state.memory[:, users])
            after = dynamics.step(before, right[:, users], torch.zeros_like(groups[users]), random)
            present[:, users], memory[:, users] = after.present, after.memory
        return State(present, memory)


def group_fits(fit: DynamicsFit, groups: Sequence[str]) -> dict[str, DynamicsFit]:
    """Give the own fit of each of a table's `groups`, or nothing if they all share one."""
    known = {folded(name): own for name, own in fit.by_group.items()}
    if known and (absent := [name for name in groups if folded(name) not in known]):
        raise InputError(
            f"the log's groups behave differently, and it has no group {absent[0]!r}: name them "
            f"as the table does. It has {listed(list(fit.by_group))}"
        )
    return {name: known[folded(name)] for name in groups} if known else {}


def fitted_dynamics(fit: DynamicsFit, groups: Sequence[str]) -> list[Dynamics]:
    """Give the estimated dynamics for a table with these `groups`, and then its resamples."""
    if not (fits := group_fits(fit, groups).values()):
        return [fit.dynamics, *fit.resamples]
    return list(map(ByGroup, zip(*([own.dynamics, *own.resamples] for own in fits), strict=True)))


def first_densities(
    fit: DynamicsFit | None, groups: Sequence[str], given: Mapping[str, float]
) -> dict[str, float]:
    """Give the first densities that the user set and, for the other `groups`, those of the log."""
    wanted = set(map(folded, groups)) - set(map(folded, given))
    logged = {} if fit is None else fit.start
    return {name: share for name, share in logged.items() if folded(name) in wanted} | dict(given)
