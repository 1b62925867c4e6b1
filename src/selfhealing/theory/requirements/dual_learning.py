"""The empirical dual's near-optimality and near-feasibility, where enumeration gives P*."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from hypothesis import strategies as st
from scipy.optimize import linprog

from selfhealing.api.claim import Check, Checks, Comparisons, at_most
from selfhealing.theory.control.draws import SEEDS, Array
from selfhealing.theory.requirements.samples import sample_error

_LIPSCHITZ, _OTHER_RATE = 2, 0.1
"""M for a squared error within 0..1, and the rate of ones in the constraint's distribution."""


@dataclass(frozen=True)
class Guesses:
    """Guess a coin by one of the constants k/`steps`, which makes ν half a step.

    The loss is the squared error on a coin of the given `rate`. The constraint is the squared
    error on another coin, and allows guesses within `radius` of that one's rate.
    """

    steps: int
    rate: float
    radius: float
    size: int
    seed: int

    @property
    def level(self) -> float:
        return self.radius**2 + _OTHER_RATE * (1 - _OTHER_RATE)

    @property
    def coarseness(self) -> float:
        """ε₀ = Mν."""
        return _LIPSCHITZ / (2 * self.steps)

    def errors(self, sampled: bool) -> Array:
        """Each guess's loss, and its constraint's value, on the population or on a sample."""
        rates = np.array([[self.rate], [_OTHER_RATE]])
        if sampled:
            rates = np.random.default_rng(self.seed).binomial(self.size, rates) / self.size
        return np.asarray((np.linspace(0, 1, self.steps + 1) - rates) ** 2 + rates * (1 - rates))

    def dual(self, sampled: bool) -> tuple[float, float]:
        """The most that the least Lagrangian can be, and the multiplier that gives it."""
        losses, values = self.errors(sampled)
        rows = np.stack([np.ones_like(values), self.level - values], 1)
        found = linprog([-1, 0], rows, losses, bounds=[(None, None), (0, None)]).x
        assert found is not None
        return found[0], found[1]


_CASES = st.builds(
    Guesses,
    steps=st.sampled_from([20, 40, 1000]),
    rate=st.integers(1, 9).map(lambda tenths: tenths / 10),
    radius=st.sampled_from([0.27, 0.31, 0.43]),
    size=st.sampled_from([10**3, 10**4, 10**9]),
    seed=SEEDS,
)


def _near_optimal(case: Guesses, coarse: bool = True, sampled: bool = True) -> Comparisons:
    losses, values = case.errors(False)
    optimum, (dual, multiplier) = losses[values <= case.level].min(), case.dual(True)
    tightened = np.sqrt(case.radius**2 - case.coarseness)  # the convex hull's problem, less ε₀
    difficulty = max(multiplier, case.dual(False)[1], (case.rate - _OTHER_RATE) / tightened - 1)
    errors = coarse * case.coarseness + sampled * sample_error(case.size)
    yield at_most("|P* − D̂*|", abs(optimum - dual), (1 + difficulty) * errors)


def _near_feasible(case: Guesses, every: bool = False, sampled: bool = True) -> Comparisons:
    (losses, values), (dual, multiplier) = case.errors(True), case.dual(True)
    solutions = losses + multiplier * (values - case.level) <= dual + 1e-7
    true = case.errors(False)[1][solutions]
    bound = case.level + sampled * sample_error(case.size)
    yield at_most("the constraint's true value", true.max() if every else true.min(), bound)


class NearOptimal:
    source = "Slides on dual (near-)PACC learning"

    def checks(self) -> Checks:
        yield Check(
            "The empirical dual is within (1 + Δ)(Mν + ε) of the constrained optimum",
            _CASES,
            _near_optimal,
            wrong={
                "a coarse model class costs nothing": partial(_near_optimal, coarse=False),
                "sampling costs nothing": partial(_near_optimal, sampled=False),
            },
        )


class NearFeasible:
    source = NearOptimal.source

    def checks(self) -> Checks:
        yield Check(
            "Some model that attains the empirical dual has a true constraint of at most c + ε",
            _CASES,
            _near_feasible,
            wrong={
                "every such model has": partial(_near_feasible, every=True),
                "some such model has at most c": partial(_near_feasible, sampled=False),
            },
        )
