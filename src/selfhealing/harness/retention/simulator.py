"""The population retention system (Equation 5.1), and the view of it that a policy gets."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.retention import Dynamics, Observation, State
from selfhealing.harness.retention.population import Population, group_number


def influx_schedule(dynamics: Dynamics, groups: tuple[str, ...], horizon: int) -> Tensor:
    """(horizon, groups): the share of absent users who join after each step."""
    left_out = torch.ones(horizon, len(groups))
    for influx in dynamics.influx:
        if influx.step > horizon:
            raise InputError(f"the influx at step {influx.step} is past the horizon, {horizon}")
        left_out[influx.step - 1, group_number(influx.group, groups)] *= 1 - influx.share
    return 1 - left_out


class RetentionSystem:
    """Every user, present or not, in several episodes side by side."""

    def __init__(self, population: Population, dynamics: Dynamics, horizon: int, seed: int) -> None:
        self.population, self.dynamics, self.horizon = population, dynamics, horizon
        self.influx = influx_schedule(dynamics, population.groups, horizon)
        self.sizes = population.sizes
        self.random = torch.Generator().manual_seed(seed)
        self.time = horizon
        self.state = State(torch.zeros(0), torch.zeros(0))

    def reset(self, episodes: int) -> None:
        present = self.population.first_users(episodes, self.random)
        self.state, self.time = State(present, torch.zeros_like(present, dtype=torch.int32)), 0

    def step(self, right: Tensor) -> None:
        """Move on, given whose prediction is right: (users,) or (episodes, users)."""
        if self.time == self.horizon:
            raise InputError("no episode is running: call reset first")
        groups, before = self.population.users.groups, self.state.present
        self.state = self.dynamics.step(self.state, right & before, groups, self.random)
        present = self.state.present
        if present.shape != before.shape or present.dtype != torch.bool:
            raise InputError(f"dynamics must return who is present as {tuple(before.shape)} bools")
        if self.influx[self.time].any():
            draw = torch.rand(present.shape, generator=self.random)
            joins = ~present & (draw < self.influx[self.time][groups])
            self.state = State(present | joins, self.state.memory * ~joins)
        self.time += 1

    def densities(self) -> Tensor:
        """(episodes, groups)"""
        parts = self.state.present.split(self.sizes.tolist(), 1)
        return torch.stack([part.sum(1, dtype=torch.int32) for part in parts], 1) / self.sizes

    def trajectories(self, right: Iterable[Tensor], episodes: int) -> Tensor:
        """(horizon + 1, episodes, groups) in fresh episodes, given `right` for each step."""
        self.reset(episodes)
        densities = [self.densities()]
        for now in right:
            self.step(now)
            densities.append(self.densities())
        return torch.stack(densities)


class BudgetedSimulator:
    """The `Simulator` protocol: it hides absent users, and counts steps against a budget."""

    def __init__(
        self, system: RetentionSystem, budget: int, pool: Population | None = None
    ) -> None:
        """Fresh users come from `pool`."""
        self._usual, self._fresh_draws = system.population, count()
        pool = pool or system.population
        ids = pool.users.ids + len(system.population.users)
        self._pool = replace(pool, users=replace(pool.users, ids=ids))
        self._system, self._budget = system, budget
        self._shown = torch.zeros(0, dtype=torch.long)
        self.horizon = system.horizon
        self.sizes, self.influx = system.sizes.clone(), system.influx.clone()
        self.spent = 0

    @property
    def episodes_left(self) -> int:
        return (self._budget - self.spent) // self.horizon

    def reset(self, episodes: int, fresh: bool = False) -> Observation:
        if not 1 <= episodes <= self.episodes_left:
            raise InputError(
                f"the policy asked for {episodes} episodes, with {self.episodes_left} left"
            )
        self._system.population = (
            self._pool.part(next(self._fresh_draws), self._usual.sizes) if fresh else self._usual
        )
        self._system.reset(episodes)
        return self._observe()

    def step(self, predictions: Tensor) -> Observation:
        present = self._system.state.present
        if predictions.shape not in (self._shown.shape, (len(present), len(self._shown))):
            raise InputError(
                f"the policy gave predictions shaped {tuple(predictions.shape)} "
                f"for {len(self._shown)} users in {len(present)} episodes"
            )
        labels = self._system.population.users.labels
        right = torch.zeros(*predictions.shape[:-1], len(labels), dtype=torch.bool)
        self._system.step(right.index_copy_(-1, self._shown, predictions == labels[self._shown]))
        self.spent += len(present)
        return self._observe()

    def _observe(self) -> Observation:
        present = self._system.state.present
        self._shown = present.any(0).nonzero()[:, 0]
        users = self._system.population.users.take(self._shown)
        return Observation(users, present.index_select(1, self._shown), self._system.densities())
