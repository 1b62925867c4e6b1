"""Episodes in an environment with finitely many states, and the critic that learns from them."""

from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from random import Random
from typing import Any

import gymnasium
import numpy as np
from scipy.sparse import coo_array

from selfhealing.api.errors import InputError
from selfhealing.harness.requirements.navigation.grid import Array

_LONGEST = 100_000


class Experience:
    """Counts of all that was seen. A signal is the reward or one of the costs."""

    def __init__(self, env: gymnasium.Env[Any, Any], costs: Sequence[str], seed: int) -> None:
        seen, done = env.observation_space, env.action_space
        discrete = gymnasium.spaces.Discrete
        if not (isinstance(seen, discrete) and isinstance(done, discrete)):
            raise InputError(f"observations and actions must be Discrete, not {seen} and {done}")
        self.env, self.costs, self.random = env, costs, Random(seed)
        self.first, self.shape = (int(seen.start), int(done.start)), (int(seen.n), int(done.n))
        self.starts, self.tries = np.zeros(self.shape[0]), np.zeros(self.shape)
        self.sums = np.zeros((*self.shape, 1 + len(costs)))
        self.onward: Counter[tuple[int, int]] = Counter()
        self.q = np.zeros_like(self.sums)
        env.reset(seed=seed)

    def play(self, policy: Array, episodes: int) -> Array:
        """Each episode's total of each signal."""
        thresholds = policy.cumsum(1)[:, :-1].tolist()
        totals = np.zeros((episodes, self.sums.shape[2]))
        for total in totals:
            steps = np.array(self._episode(thresholds))
            taken = (steps[:, 0].astype(int), steps[:, 1].astype(int))
            np.add.at(self.tries, taken, 1)
            np.add.at(self.sums, taken, steps[:, 2:])
            total += steps[:, 2:].sum(0)
        if not np.isfinite(totals).all():
            raise InputError("the environment gave a reward or a cost of NaN or infinity")
        return totals

    def _episode(self, thresholds: list[list[float]]) -> list[list[float]]:
        state = int(self.env.reset()[0]) - self.first[0]
        self.starts[state] += 1
        steps = []
        for _ in range(_LONGEST):
            action = bisect(thresholds[state], self.random.random())
            after, reward, ended, cut, info = self.env.step(action + self.first[1])
            try:
                steps.append(
                    [state, action, float(reward), *(info["costs"][c] for c in self.costs)]
                )
            except (KeyError, TypeError, IndexError):
                raise InputError(
                    f"info['costs'] must map {list(self.costs)} to numbers, but info is {info}"
                ) from None
            after = int(after) - self.first[0]
            if not (ended or cut):
                self.onward[state * self.shape[1] + action, after] += 1
                state = after
            else:
                return steps
        raise InputError(f"an episode passed {_LONGEST:,} steps: wrap the environment in TimeLimit")

    def judge(self, policy: Array, sweeps: int = 30) -> Array:
        """Temporal differences over all past steps bring `q` to `policy`. Returns its totals."""
        pairs = np.array(list(self.onward), int).reshape(-1, 2)
        size = (self.tries.size, self.shape[0])
        counts = coo_array((list(self.onward.values()), (pairs[:, 0], pairs[:, 1])), size).tocsr()
        tries = self.tries.clip(min=1)[..., None]
        for _ in range(sweeps):
            values = np.einsum("sa,sak->sk", policy, self.q)
            self.q = (self.sums + (counts @ values).reshape(self.q.shape)) / tries
        return np.asarray(self.starts @ values / self.starts.sum(), float)
