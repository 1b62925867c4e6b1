"""Theorem 2.1.1: the error of the forward Euler method."""

from dataclasses import dataclass
from functools import partial
from math import expm1

import numpy as np
from hypothesis import strategies as st

from selfhealing.api.claim import Check, Checks, Comparisons, at_most


@dataclass(frozen=True)
class Equation:
    """ẋ = rate·(sin x − sin g(t)) + ġ(t), whose solution from x₀ = 0 is g(t) = sin(ωt)/ω."""

    rate: float
    frequency: float
    horizon: float
    steps: int


@dataclass(frozen=True)
class Rough:
    """ẋ = Σⱼ 2^(−j·roughness) cos(2π2ʲt): Weierstrass's function, cut off far below Δt."""

    roughness: float
    halvings: int
    """Δt is 2 to the minus this."""
    steps: int


_ROUGH = st.builds(Rough, st.floats(0.2, 0.8), st.integers(0, 10), st.integers(1, 10))
_EQUATIONS = st.builds(
    Equation,
    rate=st.sampled_from([1.0, -1.0]) | st.floats(-2, 2),
    frequency=st.floats(0.5, 6),
    horizon=st.floats(0.25, 2),
    steps=st.integers(1, 200),
)


def _within_bound(case: Equation, order: int = 1, growth: bool = True) -> Comparisons:
    step, omega = case.horizon / case.steps, case.frequency
    times = step * np.arange(case.steps + 1)
    exact = np.sin(omega * times) / omega
    iterates = [0.0]
    for time, on_path in zip(times[:-1], exact, strict=False):
        slope = case.rate * (np.sin(iterates[-1]) - np.sin(on_path)) + np.cos(omega * time)
        iterates.append(iterates[-1] + step * slope)
    exponent = abs(case.rate) * case.horizon
    spread = expm1(exponent) / exponent if exponent and growth else 1
    constant = omega / 2 * case.horizon * spread  # ω bounds |ẍ|
    yield at_most("the largest error", np.abs(iterates - exact).max(), constant * step**order)


def _rough(case: Rough, whole_period: bool = False) -> Comparisons:
    """|F| ≤ B, so K steps err by at most 2BKΔt. No such constant serves up to a fixed time."""
    step, waves = 2.0**-case.halvings, 2.0 ** np.arange(24)[:, None]
    times = step * np.arange((2**case.halvings if whole_period else case.steps) + 1)
    heights, phases = waves**-case.roughness, 2 * np.pi * waves * times
    iterates = step * np.cumsum(np.sum(heights * np.cos(phases), 0))[:-1]
    exact = np.sum(heights * np.sin(phases) / (2 * np.pi * waves), 0)[1:]
    bound = 2 * heights.sum() * case.steps * step
    yield at_most("the largest error", np.abs(iterates - exact).max(), bound)


class Euler:
    """F is Lipschitz in x and continuous in t. Cases are scalar equations with known solutions."""

    source = "Theorem 2.1.1"

    def checks(self) -> Checks:
        yield Check(
            "Over a fixed number of steps, Euler's error is at most CΔt even if F is rough in t",
            _ROUGH,
            _rough,
            wrong={"the same C up to a fixed time": partial(_rough, whole_period=True)},
        )
        yield Check(
            "Up to time H, Euler's error is at most CΔt, where C = M(e^(LH) − 1)/(2L), L is the "
            "Lipschitz constant and M bounds |ẍ|",
            _EQUATIONS,
            _within_bound,
            wrong={
                "Δt² for Δt": partial(_within_bound, order=2),
                "C = MH/2, as if errors did not grow": partial(_within_bound, growth=False),
            },
        )
