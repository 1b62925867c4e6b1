"""Checks on user dynamics and on policies."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.registry.lookup import build
from selfhealing._internal.torch.state import seeded
from selfhealing.api.classifier import Classifier
from selfhealing.api.retention import Dynamics, Policy, State
from selfhealing.api.table import TableRows
from selfhealing.harness.retention.population import Population
from selfhealing.harness.retention.simulator import BudgetedSimulator, RetentionSystem
from selfhealing.testing import toys

_USERS, _HORIZON, _STEPS = 40, 3, 24
_AWAY = torch.arange(_USERS) % 4 == 0


class _Hiding(Population):
    """A quarter of its users never take part."""

    def first_users(self, episodes: int, random: torch.Generator) -> Tensor:
        return super().first_users(episodes, random) & ~_AWAY


def _users() -> TableRows:
    features, ids = torch.randn(_USERS, 2), torch.arange(_USERS)
    return TableRows(features, (features[:, 0] > 0).long(), ids // (_USERS // 2), ids)


def check_dynamics(dynamics: Any) -> Iterator[str]:
    toys.expect(dynamics, Dynamics)
    groups, present = _users().groups, torch.rand(3, _USERS) < 0.7
    right = present & (torch.rand(3, _USERS) < 0.5)

    def stepped(seed: int) -> State:
        state = State(present.clone(), torch.zeros(3, _USERS, dtype=torch.int32))
        with seeded(seed):
            found: State = dynamics.step(
                state, right.clone(), groups, torch.Generator().manual_seed(0)
            )
        return found

    state = stepped(0)
    if (state.present.shape, state.present.dtype) != (present.shape, torch.bool):
        yield "`present` must be booleans of shape (episodes, users)."
    elif not state.present.equal(stepped(1).present):
        yield "It draws on the global generator: pass generator=random, for equal luck."


def check_policy(policy: Any) -> Iterator[str]:
    toys.expect(policy, Policy)
    rows, classifier = _users(), Classifier((2, 2))
    dynamics = build("dynamics", {"name": "bernoulli", "comeback": 0, "stay_wrong": 0.9})

    def plan(users: TableRows) -> list[Tensor]:
        system = RetentionSystem(
            _Hiding(users, ("a", "b"), torch.full((2,), 0.9)), dynamics, _HORIZON, 0
        )
        return [policy.fit(BudgetedSimulator(system, _STEPS), classifier).weights]

    (weights,) = plan(rows)
    if weights.shape != (_HORIZON, len(classifier.initial())) or not weights.isfinite().all():
        yield "Its plan must have finite weights of shape (horizon, the classifier's size)."
        return
    other = replace(rows, features=rows.features + 9 * _AWAY[:, None], labels=rows.labels ^ _AWAY)
    both = iter([rows, other])
    if not toys.repeats(lambda: plan(rows)):
        yield toys.UNSEEDED
    elif not toys.repeats(lambda: plan(next(both))):
        yield (
            "Its plan changes with users who never take part: learn only from the observations "
            "that `reset` and `step` return, not from the simulator's private attributes."
        )
