"""One shard of work: fit one policy under one dynamics with one seed, and evaluate it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfhealing._internal.torch.state import seeded
from selfhealing.api.classifier import Classifier
from selfhealing.api.errors import InputError
from selfhealing.api.retention import Dynamics, Plan, Policy, membership
from selfhealing.harness.core.storage import Record
from selfhealing.harness.retention.population import Population
from selfhealing.harness.retention.simulator import BudgetedSimulator, RetentionSystem
from selfhealing.harness.retention.yardstick import best_fixed

_VARIANT_EPISODES = 8
"""Few are needed, since all policies meet the same random numbers."""
DRAWS = 25
"""Other users are drawn this many times for each fit, since one draw may decide a group's fate."""


@dataclass(frozen=True)
class Trial:
    """It can be pickled, and its result depends on its fields alone."""

    population: Population
    pool: Population
    """Those users and more from the training rows, for a policy that asks for fresh ones."""
    held_out: Population
    """Other users from the training rows, on whom a seed is chosen."""
    unseen: Population
    """Users from the test rows, on whom the policies are compared."""
    classifier: Classifier
    dynamics: Dynamics
    policy: Policy | None
    """None stands for the yardstick."""
    horizon: int
    steps: int
    episodes: int
    seed: tuple[int, int]
    """The experiment's seed, and the number of this fit."""
    variants: tuple[Dynamics, ...] = ()
    """The dynamics with other plausible constants, under which the plan is deployed as well."""

    @property
    def inputs(self) -> list[Any]:
        """The fields, in the form that the store hashes."""
        populations = (self.population, self.pool, self.held_out, self.unseen)
        rows = [[vars(each.users), each.groups, each.start] for each in populations]
        sizes = [self.classifier.widths, self.horizon, self.steps, self.episodes, DRAWS]
        return ["retention", rows, sizes, self.dynamics, self.policy, self.seed, self.variants]

    def __call__(self) -> Record:
        # Every policy is evaluated with the same random numbers, which none has learned from.
        own, learning, fresh = np.random.SeedSequence(self.seed).generate_state(3).tolist()
        system = RetentionSystem(self.population, self.dynamics, self.horizon, learning)
        simulator = BudgetedSimulator(system, self.steps, self.pool)
        with seeded(own):
            if self.policy is None:
                plan = best_fixed(system, self.classifier, self.pool)
            else:
                plan = self.policy.fit(simulator, self.classifier)
            self._check(plan)
            tensors = {
                "weights": plan.weights,
                "densities": self._deployed(plan, self.population, fresh),
                "held_out": self._among_others(plan, self.held_out, fresh),
                "unseen": self._among_others(plan, self.unseen, fresh),
                "accuracy": self._accuracy(plan, self.population),
                "unseen_accuracy": self._accuracy(plan, self.unseen),
            }
            varied = [replace(self, dynamics=d, episodes=_VARIANT_EPISODES) for d in self.variants]
            if ends := [each._among_others(plan, self.held_out, fresh) for each in varied]:
                tensors["varied"] = torch.stack(ends)
        forecast = {} if plan.forecast is None else {"forecast": plan.forecast}
        return Record({**tensors, **forecast}, {"steps": simulator.spent})

    def _check(self, plan: Plan) -> None:
        shape = (self.horizon, len(self.classifier.initial()))
        name = type(self.policy).__name__
        if plan.weights.shape != shape:
            raise InputError(f"{name} gave weights shaped {tuple(plan.weights.shape)}, not {shape}")
        if not all(each.isfinite().all() for each in vars(plan).values() if each is not None):
            raise InputError(f"{name} diverged: its plan holds NaN or infinity")

    def _accuracy(self, plan: Plan, population: Population) -> Tensor:
        """Of the last model on each whole group, absent users included."""
        users = population.users
        right = self.classifier.predict(plan.weights[-1], users.features) == users.labels
        return membership(users.groups, len(population.groups)) @ right.float() / population.sizes

    def _among_others(self, plan: Plan, others: Population, seed: int) -> Tensor:
        """(episodes, groups): the last densities, with as many users as were met, from `others`."""
        random, ends = torch.Generator().manual_seed(seed), []
        parts = torch.arange(self.episodes).tensor_split(min(DRAWS, self.episodes))
        for number, part in enumerate(parts):
            drawn = others.resampled(self.population.sizes, random)
            trial = replace(self, episodes=len(part))
            ends.append(trial._deployed(plan, drawn, seed + number)[-1])
        return torch.cat(ends)

    def _deployed(self, plan: Plan, population: Population, seed: int) -> Tensor:
        users = population.users
        right = (self.classifier.predict(w, users.features) == users.labels for w in plan.weights)
        system = RetentionSystem(population, self.dynamics, self.horizon, seed)
        return system.trajectories(right, self.episodes)
