"""Section 2.2: optimal control in continuous time, on problems whose value function is known."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from hypothesis import strategies as st
from scipy.integrate import cumulative_trapezoid
from scipy.special import exprel

from selfhealing.api.claim import Check, Checks, Comparisons, at_most, equal
from selfhealing.theory.control.draws import Array

_STEPS, _DISCRETE = 64, 2e-3
"""A solver's piecewise constant controls, and the error that they leave, which is O(Δt²)."""
_H = 1e-5
"""The step of central differences."""


@dataclass(frozen=True)
class Regulator:
    """ẋ = ax + u from z, with the running loss (qx² + cu²)/2 and the terminal loss sx²/2."""

    a: float
    q: float
    c: float
    s: float
    z: float
    horizon: float

    def curvature(self, left: float | Array) -> Array:
        """V = Px²/2 with the time `left`, where P solves the scalar Riccati equation."""
        rate = np.sqrt(self.a**2 + self.q / self.c)
        bend = np.tanh(rate * left) / rate
        top = self.s + (self.q + self.a * self.s) * bend
        return np.asarray(top / (1 + (self.s / self.c - self.a) * bend))

    def value(self, left: float, x: float) -> float:
        return float(self.curvature(left) * x**2 / 2)

    def solved(self) -> tuple[float, Array, Array]:
        """The least cost, its states and its controls, by least squares and no theorem."""
        step, knots = self.horizon / _STEPS, np.arange(_STEPS + 1)
        free = self.z * np.exp(self.a * step * knots)
        lags = knots[:, None] - knots[1:]
        effect = (lags >= 0) * np.exp(self.a * step * lags) * step * exprel(self.a * step)
        weights = self.q * step * np.r_[0.5, np.ones(_STEPS - 1), 0.5] + self.s * (knots == _STEPS)
        normal = effect.T * weights @ effect + self.c * step * np.eye(_STEPS)
        controls = -np.linalg.solve(normal, effect.T @ (weights * free))
        states = free + effect @ controls
        return (weights @ states**2 + self.c * step * controls @ controls) / 2, states, controls


@dataclass(frozen=True)
class Reach:
    """ẋ = u from z with |u| ≤ 1, no running loss, and the terminal loss sign·|x|. V has kinks."""

    sign: int
    z: float
    horizon: float

    def value(self, left: float, x: float) -> float:
        return max(abs(x) - left, 0) if self.sign > 0 else -abs(x) - left

    def overshooting(self, left: float, x: float) -> float:
        """It meets the equation wherever it is smooth, and the terminal condition too."""
        return self.sign * abs(x) - left


def _quarters(low: float, high: float) -> st.SearchStrategy[float]:
    return st.integers(round(4 * low), round(4 * high)).map(lambda count: count / 4)


_WEIGHTS, _TIMES = _quarters(0.5, 2), _quarters(0.25, 1)
_REGULATORS = st.builds(
    Regulator, _quarters(-1, 1), _WEIGHTS, _WEIGHTS, _quarters(0, 2), _quarters(-2, 2), _TIMES
)
_STARTS = st.just(0.0) | _quarters(-1.5, 1.5)
_REACHES = st.builds(Reach, st.sampled_from([1, -1]), _STARTS, _TIMES)


def _maximises(case: Regulator, end: int = -1, running: int = 1) -> Comparisons:
    """The costate solves ṗ = −∂H/∂x = qx − ap backwards, along the solver's states."""
    _, states, controls = case.solved()
    times = np.linspace(0, case.horizon, _STEPS + 1)
    growth = np.exp(case.a * times)
    pushed = cumulative_trapezoid(running * case.q * states * growth, times, initial=0)
    costates = (end * case.s * states[-1] * growth[-1] + pushed - pushed[-1]) / growth
    middle = (costates[1:] + costates[:-1]) / 2
    others = np.linspace(-10, 10, 401)[:, None]
    best, own = (middle * u - case.c * u**2 / 2 for u in (others, controls))
    yield at_most("H at another control", best.max(0), own, 1e-5)
    slopes = case.curvature(case.horizon - times) * states
    yield equal("the costate, against −∂V/∂x", costates, -slopes, _DISCRETE)


class ContinuousMaximum:
    source = "Theorem 2.2.1"

    def checks(self) -> Checks:
        yield Check(
            "An optimal control maximises H at each time, and the costate is −∂V/∂x",
            _REGULATORS,
            _maximises,
            wrong={
                "the costate ends at +∇Φ": partial(_maximises, end=1),
                "the costate ignores the running loss": partial(_maximises, running=0),
            },
        )


def _splits(given: tuple[Regulator, float], myopic: bool = False) -> Comparisons:
    case, share = given
    ahead = case.s if myopic else float(case.curvature((1 - share) * case.horizon))
    first = replace(case, s=ahead, horizon=share * case.horizon).solved()[0]
    yield equal("the first part's least cost", first, case.value(case.horizon, case.z), _DISCRETE)


def _reaches(given: tuple[Reach, float], myopic: bool = False) -> Comparisons:
    case, share = given
    ends = np.linspace(-1, 1, 33) * share * case.horizon + case.z
    ends = np.append(ends, np.clip(0, ends[0], ends[-1]))
    least = min(case.value(0 if myopic else (1 - share) * case.horizon, end) for end in ends)
    yield equal("the least value within reach", least, case.value(case.horizon, case.z))


class DynamicProgramming:
    source = "Theorem 2.2.3"

    def checks(self) -> Checks:
        says = "V is the least cost up to any time τ, plus V from there"
        yield Check(
            says,
            st.tuples(_REGULATORS, _TIMES),
            _splits,
            wrong={"Φ can stand in for V at τ": partial(_splits, myopic=True)},
        )
        yield Check(
            f"With bounded controls too, {says}",
            st.tuples(_REACHES, _TIMES),
            _reaches,
            wrong={"Φ can stand in for V there": partial(_reaches, myopic=True)},
        )


def _slopes(value: Callable[[float, float], float], left: float, x: float) -> Array:
    """∂V/∂t and ∂V/∂x."""
    rises = value(left - _H, x) - value(left + _H, x), value(left, x + _H) - value(left, x - _H)
    return np.asarray(np.divide(rises, 2 * _H))


def _classical(case: Regulator, sign: int = 1) -> Comparisons:
    in_time, in_state = _slopes(case.value, case.horizon, case.z)
    least = case.q * case.z**2 / 2 + in_state * case.a * case.z - in_state**2 / (2 * case.c)
    yield equal("∂V/∂t", sign * in_time, -least, 1e-6)
    yield equal("V at the end", case.value(0, case.z), case.s * case.z**2 / 2)


def _viscous(case: Reach, overshoot: bool = False) -> Comparisons:
    """A smooth function that touches V at a kink has slopes between those of its two sides."""
    value = case.overshooting if overshoot else case.value
    before, after = (_slopes(value, case.horizon, case.z + side) for side in (-1e-3, 1e-3))
    in_time, in_state = np.linspace(before, after, 21).T
    residual, turn = in_time - np.abs(in_state), after[1] - before[1]
    if turn >= -1e-6:
        yield at_most("the equation's left side, touching from below", residual, 0, 1e-6)
    if turn <= 1e-6:
        yield at_most("0, against the left side touching from above", 0, residual, 1e-6)
    yield equal("V at the end", value(0, case.z), case.sign * abs(case.z))


class HamiltonJacobiBellman:
    """The theorem is printed with its "= 0" inside the infimum, and with s, z for t, x.

    Its evident meaning is what is checked.
    """

    source = "Theorem 2.2.4"

    def checks(self) -> Checks:
        yield Check(
            "Where V is smooth, ∂V/∂t + inf(L + ∇V·F) = 0, and V ends as Φ",
            _REGULATORS,
            _classical,
            wrong={"time runs the other way": partial(_classical, sign=-1)},
        )
        yield Check(
            "At its kinks, V solves that equation in the viscosity sense",
            _REACHES,
            _viscous,
            wrong={"so does any solution almost everywhere": partial(_viscous, overshoot=True)},
        )
