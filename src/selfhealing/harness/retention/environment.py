"""The population retention system as a Gymnasium environment."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from selfhealing._internal.registry.lookup import Spec
from selfhealing.api.errors import InputError
from selfhealing.api.options import parse
from selfhealing.api.retention import FittedDynamics, density_loss
from selfhealing.harness.retention.experiment import Retention
from selfhealing.harness.retention.from_fit import first_densities, fitted_dynamics
from selfhealing.harness.retention.population import Population
from selfhealing.harness.retention.simulator import RetentionSystem

_Observation = dict[str, NDArray[Any]]


class RetentionEnv(gymnasium.Env[_Observation, NDArray[np.int64]]):
    """An action is a class for each user, and the reward is the mean of log λ after the step.

    Absent users' features are 0, their labels and groups are −1, and their actions are ignored.
    `seed` chooses the users from the table; `reset(seed=...)` seeds the episodes.
    """

    def __init__(
        self,
        data: Spec = "two-blobs",
        dynamics: Spec = "bernoulli",
        horizon: int = 20,
        users: int = 1000,
        start: Mapping[str, float] | None = None,
        seed: int = 0,
    ) -> None:
        plugins = {"kind": "retention", "data": data, "dynamics": [dynamics], "policies": "erm"}
        sizes = {"horizon": horizon, "steps": horizon, "users": users, "start": start or {}}
        given = parse(Retention, {**plugins, **sizes, "seed": seed})
        table = given.data.table()
        (chosen,) = given.dynamics
        fit = chosen.fit() if isinstance(chosen, FittedDynamics) else None
        first = first_densities(fit, table.groups, given.start)
        population = Population.drawn(table.train, table.groups, given.users, first, seed)
        simulated = fitted_dynamics(fit, table.groups)[0] if fit else chosen
        self._system = RetentionSystem(population, simulated, given.horizon, seed)
        features = population.users.features
        count, reach = len(features), float(features.abs().max()) + 1
        self.action_space = spaces.MultiDiscrete([len(table.classes)] * count)
        observations: Any = spaces.Dict(
            present=spaces.MultiBinary(count),
            features=spaces.Box(-reach, reach, tuple(features.shape)),
            labels=spaces.Box(-1, len(table.classes) - 1, (count,), np.int64),
            groups=spaces.Box(-1, len(table.groups) - 1, (count,), np.int64),
            densities=spaces.Box(0, 1, (len(table.groups),)),
            step=spaces.Box(0, horizon, (1,), np.int64),
        )
        self.observation_space = observations

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[_Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._system.random.manual_seed(int(self.np_random.integers(2**32)))
        self._system.reset(1)
        return self._observe(), {}

    def step(
        self, action: NDArray[np.int64]
    ) -> tuple[_Observation, float, bool, bool, dict[str, Any]]:
        system, labels = self._system, self._system.population.users.labels
        if np.shape(action) != tuple(labels.shape):
            raise InputError(f"an action is {len(labels)} classes, not shape {np.shape(action)}")
        system.step(torch.tensor(np.asarray(action)) == labels)
        reward = -float(density_loss(system.densities()[0], system.sizes))
        return self._observe(), reward, system.time == system.horizon, False, {}

    def _observe(self) -> _Observation:
        users, present = self._system.population.users, self._system.state.present[0]
        shown = {
            "present": present.to(torch.int8),
            "features": users.features.where(present[:, None], 0),
            "labels": users.labels.where(present, -1),
            "groups": users.groups.where(present, -1),
            "densities": self._system.densities()[0],
            "step": torch.tensor([self._system.time]),
        }
        return {name: each.numpy() for name, each in shown.items()}
