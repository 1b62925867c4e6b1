"""The two systems against their Markov chains."""

import numpy as np
import pytest
import torch

from selfhealing.api.retention import State
from selfhealing.plugins.dynamics.churn import Bernoulli, ThreeStrikes
from selfhealing.plugins.dynamics.word_of_mouth import WordOfMouth


def densities(dynamics, outcomes, users=50_000):
    """The share present after each step, when everyone starts and gets the same outcomes."""
    state = State(torch.ones(2, users, dtype=torch.bool), torch.zeros(2, users, dtype=torch.int32))
    random, shares = torch.Generator().manual_seed(0), []
    for right in outcomes:
        state = dynamics.step(state, state.present & right, torch.zeros(users).long(), random)
        shares.append(state.present.float().mean().item())
    return shares


def test_bernoulli_follows_its_two_state_chain():
    outcomes = [True, False, False, True, True, False, True]
    expected, share = [], 1.0
    for right in outcomes:
        share = share * (0.9 if right else 0.3) + (1 - share) * 0.2
        expected.append(share)
    found = densities(Bernoulli(stay_right=0.9, stay_wrong=0.3, comeback=0.2), outcomes)
    assert found == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize(
    ("strikes", "outcomes", "expected"),
    [
        (3, "WWWR", [1, 1, 0, 0]),
        (3, "WWRWWRWWW", [1, 1, 1, 1, 1, 1, 1, 1, 0]),
        (1, "RRW", [1, 1, 0]),
    ],
)
def test_only_consecutive_mistakes_count(strikes, outcomes, expected):
    dynamics = ThreeStrikes(strikes=strikes, comeback=0)
    assert densities(dynamics, [each == "R" for each in outcomes], users=3) == expected


def test_a_user_returns_with_a_clean_slate():
    chain = np.array([[0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [0.25, 0, 0, 0.75]])
    expected = [1 - np.linalg.matrix_power(chain, step)[0, 3] for step in range(1, 13)]
    assert densities(ThreeStrikes(comeback=0.25), [False] * 12) == pytest.approx(
        expected, abs=0.006
    )


def test_word_of_mouth_moves_each_group_by_the_accuracy_of_its_present_users():
    ids = torch.arange(200_000)
    groups, present = ids // 100_000, (ids % 20 < 10)[None]
    right = present & (ids % 20 < torch.tensor([9, 6])[groups])
    chances = {"stay_low": 0.5, "stay_high": 0.9, "join_low": 0.1, "join_high": 0.3}
    dynamics = WordOfMouth(threshold=0.7, steepness=10, **chances)
    after = dynamics.step(State(present, 0 * ids), right, groups, torch.manual_seed(0)).present
    for group, satisfied in enumerate(1 / (1 + np.exp([-2, 1]))):
        for who in (right, present & ~right):
            stayed = after[who & (groups == group)].float().mean().item()
            assert stayed == pytest.approx(0.5 + 0.4 * satisfied, abs=0.02)
        joined = after[~present & (groups == group)].float().mean().item()
        assert joined == pytest.approx(0.1 + 0.2 * satisfied, abs=0.01)
