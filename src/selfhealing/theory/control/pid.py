"""The running loss of Equation 4.3, with its proportional, integral and derivative terms."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
from hypothesis import strategies as st

from selfhealing.api.claim import Check, Checks, Comparisons, Misprint, at_most, equal
from selfhealing.theory.control.draws import PRICES, SAMPLERS, SHAPES, Array, off
from selfhealing.theory.control.optimum import ControlProblem, minimiser

POSITIVE = PRICES.map(lambda c: c or 1.0)


@st.composite
def three_terms(draw: st.DrawFn, orthogonal: bool) -> ControlProblem:
    """If `orthogonal`, so are the layers, and they carry three mutually orthogonal bases along.

    The first state then lies in the P subspace: it is clean.
    """
    depth, c, sampler = draw(st.integers(1, 4)), draw(POSITIVE), draw(SAMPLERS)
    if not orthogonal:
        size, rank = draw(SHAPES)
        layers = np.array([sampler.invertible(size) for _ in range(depth)])
        bases = np.array([[sampler.basis(size, rank) for _ in "PID"] for _ in range(depth)])
        return ControlProblem(layers, bases, c, sampler.array(size))
    size = draw(st.integers(3, 6))
    rank = draw(st.integers(1, size // 3))
    layers = np.array([sampler.orthogonal(size) for _ in range(depth)])
    first = np.array(np.hsplit(sampler.basis(size, 3 * rank), 3))
    carried = accumulate(layers[:-1], lambda bases, layer: layer @ bases, initial=first)
    return ControlProblem(layers, np.array(list(carried)), c, first[0] @ sampler.array(rank))


@dataclass(frozen=True)
class Step:
    """One layer's loss."""

    bases: Array
    c: float
    state: Array
    past_sum: Array
    previous: Array

    @property
    def shifts(self) -> Array:
        """What the P, I and D terms add to the controlled state."""
        return np.array([0 * self.state, self.past_sum, -self.previous])

    def strayed(self, vectors: Array) -> Array:
        """Qʲ times the j-th vector."""
        return np.asarray((off(self.bases) @ vectors[..., None])[..., 0])


@st.composite
def _steps(draw: st.DrawFn) -> Step:
    (size, rank), sampler = draw(SHAPES), draw(SAMPLERS)
    bases = np.array([sampler.basis(size, rank) for _ in "PID"])
    return Step(bases, draw(POSITIVE), *sampler.array(3, size))


def _separated(step: Step, factor: float = 2) -> Comparisons:
    apart = np.sum(step.strayed(step.state) ** 2, 1) + np.sum(step.strayed(step.shifts) ** 2, 1)
    loss = np.sum(step.strayed(step.state + step.shifts) ** 2) / 2
    yield at_most("the running loss", loss, (apart[0] + factor * apart[1:].sum()) / 2)


def _minimised(step: Step, history: float = 1) -> Comparisons:
    def residuals(controls: Array) -> Array:
        terms = step.strayed(controls[:, None] + step.state + step.shifts)
        return np.hstack([terms.reshape(len(controls), -1), np.sqrt(step.c) * controls])

    size = len(step.state)
    pull = step.c * step.state - history * step.strayed(step.shifts).sum(0)
    closed_form = np.linalg.solve(step.c * np.eye(size) + off(step.bases).sum(0), pull)
    yield equal("the controlled state", step.state + minimiser(residuals, size), closed_form)


class PIDLoss:
    source = "Equations 4.3, 4.7"

    def checks(self) -> Checks:
        yield Check(
            "The I and D terms are each at most twice their present and past parts together",
            _steps(),
            _separated,
            wrong={"1.2 for 2": partial(_separated, factor=1.2)},
        )
        yield Check(
            "With past sum s and previous state p, one layer's loss is least at "
            "(cI + Qᴾ + Qᴵ + Qᴰ)⁻¹(cx − Qᴵs + Qᴰp)",
            _steps(),
            _minimised,
            wrong={"the minimiser without s and p": partial(_minimised, history=0)},
        )
        yield Misprint(
            "The I and D terms are each at most their present and past parts together",
            _steps(),
            partial(_separated, factor=1),
            "‖a + b‖² ≤ ‖a‖² + ‖b‖² lacks a factor 2. The best control does depend on the past.",
        )
