"""Small Markov decision processes with two actions, solved exactly by linear algebra."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray
from scipy.special import rel_entr

from selfhealing.theory.control.draws import SEEDS, Array

Moves = NDArray[np.int64]
"""A deterministic system: the next state for each state and action."""
_CHANCES = np.array([0.001, 0.1, 0.4, 0.5, 0.6, 0.9, 0.999])


@dataclass(frozen=True)
class Process:
    """A true system, a surrogate and two policies, each the chance of action 1 in every state."""

    places: Array
    """Where each state lies on a line."""
    rewards: Array
    start: Array
    discount: float
    true: Moves
    surrogate: Moves
    old: Array
    new: Array

    def kernel(self, moves: Moves, policy: Array) -> Array:
        """The chance of going from each row's state to each column's."""
        return np.asarray(np.einsum("sa,san->sn", _both(policy), np.eye(len(policy))[moves]))

    def values(self, moves: Moves, policy: Array) -> Array:
        return np.linalg.solve(self._system(moves, policy), self.rewards)

    def value(self, moves: Moves, policy: Array) -> float:
        return float(self.start @ self.values(moves, policy))

    def visits(self, moves: Moves, policy: Array) -> Array:
        """ρ of Equation 5.12, whose mass is 1/(1 − γ)."""
        return np.linalg.solve(self._system(moves, policy).T, self.start)

    def _system(self, moves: Moves, policy: Array) -> Array:
        return np.eye(len(policy)) - self.discount * self.kernel(moves, policy)

    def lipschitz(self, moves: Moves, policy: Array) -> float:
        """The least L for that value function. On a line, neighbours attain it."""
        return float(np.abs(np.diff(self.values(moves, policy)) / np.diff(self.places)).max())

    def error(self, moves: Moves, policy: Array, visitor: Array) -> float:
        """E‖F − F*‖ under `policy`, over the states that `visitor` reaches in the true system."""
        misses = np.abs(self.places[moves] - self.places[self.true])
        return float(self.visits(self.true, visitor) @ (_both(policy) * misses).sum(1))

    def drift(self, lipschitz: float, kappa: float, printed: bool = False) -> float:
        """The last term of Proposition 5.5.2."""
        odds = self.discount / (1 - self.discount)
        term = 2 * float(np.abs(self.places).max()) * kappa * odds
        return term if printed else term * 2**0.5 * lipschitz * odds


def root_kl(first: Array, second: Array) -> Array:
    """√KL(first ‖ second) in each state."""
    return np.asarray(np.sqrt(rel_entr(_both(first), _both(second)).sum(1).clip(min=0)))


def _both(policy: Array) -> Array:
    return np.stack([1 - policy, policy], 1)


def _random(size: int, discount: float, seed: int) -> Process:
    random = np.random.default_rng(seed)
    places = np.sort(random.choice(np.arange(-4, 5), size, replace=False)) / 4
    start = np.eye(size)[0] if random.random() < 0.5 else np.full(size, 1 / size)
    true, other = random.integers(size, size=(2, size, 2))
    surrogate = np.where(random.random((size, 2)) < 0.3, other, true)
    old, new = random.choice(_CHANCES, (2, size))
    rewards = random.integers(0, 4, size).astype(float)
    return Process(places, rewards, start, discount, true, surrogate, old, new)


def _lure(prize: int, discount: float, chance: float) -> Process:
    """Action 1 leads from a paying state to a dead end, where the surrogate sees a way on."""
    true, surrogate = np.array([[[0, 1], [end, end], [2, 2]] for end in (1, 2)])
    old, new = np.full(3, 0.001), np.full(3, chance)
    rewards = np.array([1.0, 0.0, prize])
    return Process(
        np.array([-1.0, 0, 1]), rewards, np.eye(3)[0], discount, true, surrogate, old, new
    )


def _switch(discount: float, old: float, new: float) -> Process:
    """The action is the next state, which makes Pinsker's inequality nearly tight."""
    moves, line = np.array([[0, 1], [0, 1]]), np.array([0.0, 1.0])
    return Process(line, line, 1 - line, discount, moves, moves, np.full(2, old), np.full(2, new))


_DISCOUNTS = st.sampled_from([0.9, 0.1, 0.5, 0.99])
_POLICIES = st.sampled_from(_CHANCES.tolist())
PROCESSES = st.one_of(
    st.builds(_random, st.integers(2, 4), _DISCOUNTS, SEEDS),
    st.builds(_lure, st.integers(2, 40), _DISCOUNTS, _POLICIES),
    st.builds(_switch, _DISCOUNTS, _POLICIES, _POLICIES),
)
"""Random processes, and two families that come close to the bounds."""
