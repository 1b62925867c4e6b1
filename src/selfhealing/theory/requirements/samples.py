"""How a constraint that was met on a sample does on the population."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from hypothesis import strategies as st

from selfhealing.api.claim import Check, Checks, Comparisons, at_most, equal
from selfhealing.theory.control.draws import SEEDS, Array

RISK = 0.05


def sample_error(size: int) -> float:
    """The slides' ε for one constraint, a VC dimension of 1, and losses up to 1."""
    return float(np.sqrt((1 + np.log(4 * 2 * size / RISK)) / size))


@dataclass(frozen=True)
class Thresholds:
    """Accept the most uniform x ≤ θ, at a rate of at most `level`. The true rate is θ."""

    size: int
    level: float
    seed: int

    def excesses(self, size: int, repeats: int = 400) -> Array:
        """The true rate less the level, at the empirical solution, for many samples."""
        draws = np.random.default_rng([self.seed, size]).random((repeats, size), np.float32)
        allowed = int(self.level * size)
        return np.asarray(np.partition(draws, allowed, axis=1)[:, allowed] - self.level)


_CASES = st.builds(Thresholds, st.sampled_from([20, 40]), st.sampled_from([0.25, 0.5, 0.75]), SEEDS)


def _bounded(case: Thresholds, power: float = 0.5) -> Comparisons:
    size = 16 * case.size
    bound = sample_error(size) ** (2 * power)
    yield at_most("the share beyond ε", (case.excesses(size, 100) > bound).mean(), RISK)


def _rate(case: Thresholds, power: float = 0.5) -> Comparisons:
    few, many = (np.sqrt(np.mean(case.excesses(k * case.size) ** 2)) for k in (1, 16))
    yield equal("the power of 1/N", np.log(few / many) / np.log(16), power, 0.12)


class SampleRate:
    source = "Slides on dual (near-)PACC learning"

    def checks(self) -> Checks:
        yield Check(
            "With chance 1 − δ the true value is within ε = B·√((1 + log(4m(2N)^d/δ))/N) of c",
            _CASES,
            _bounded,
            wrong={"ε² is a bound too": partial(_bounded, power=1.0)},
        )
        yield Check(
            "The distance from the level does fall as 1/√N",
            _CASES,
            _rate,
            wrong={"as 1/N": partial(_rate, power=1.0), "as N^(−1/4)": partial(_rate, power=0.25)},
        )
