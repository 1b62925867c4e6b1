"""The shipped multiplier updates on convex problems, against SciPy's solutions."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint, minimize

from selfhealing.api.claim import Check, Checks, Comparisons, at_most, equal
from selfhealing.api.data import Samples
from selfhealing.api.requirements import Part, Requirement
from selfhealing.plugins.trainers.lagrangian.multipliers import Multipliers
from selfhealing.plugins.trainers.lagrangian.trainers import PrimalDual, Resilient
from selfhealing.theory.control.draws import Array

_ASCENT: dict[str, Any] = {"dual_rate": 1.0, "damping": 0.0, "adaptive": False}
_NO_DATA = Part(Samples.of(torch.zeros(0), torch.zeros(0)))


@dataclass(frozen=True)
class QuadraticProgram:
    """The least ½‖θ − target‖² in the plane, with A·θ ≤ levels for two unit rows."""

    target: Array
    degrees: int
    """Between the rows."""
    levels: Array
    cost: float
    """Of relaxing."""

    @property
    def rows(self) -> Array:
        angle = np.radians(self.degrees)
        return np.array([[1, 0], [np.cos(angle), np.sin(angle)]])

    def solved(self, relax: bool = False) -> tuple[float, Array]:
        """By SLSQP: the optimum, and θ followed by the relaxations."""
        weights, centre = np.array([1, 1, self.cost, self.cost]), np.pad(self.target, (0, 2))
        within: Any = LinearConstraint(np.hstack([self.rows, -np.eye(2) * relax]), ub=self.levels)
        how: dict[str, Any] = {"jac": lambda x: weights * (x - centre), "options": {"ftol": 1e-14}}
        solve: Any = minimize
        found = solve(
            lambda x: weights @ (x - centre) ** 2 / 2,
            centre,
            method="SLSQP",
            constraints=within,
            **how,
        )
        return float(found.fun), found.x

    def primal(self, multipliers: Array) -> Array:
        return self.target - multipliers @ self.rows

    def dual(self, multipliers: Array) -> float:
        point = self.primal(multipliers)
        slack = self.rows @ point - self.levels
        return float(((point - self.target) ** 2).sum() / 2 + multipliers @ slack)

    def ascended(self, trainer: PrimalDual, steps: int = 24) -> Array:
        """The trainer's multipliers, with the Lagrangian minimised exactly at each step."""
        dual = Multipliers(Requirement(("first", "second"), 0.0, lambda b: b.losses), _NO_DATA, 0)
        rows, unused = self.rows, torch.zeros(0)
        for _ in range(steps):
            slack = rows @ (self.target - dual.values.numpy() @ rows) - self.levels
            trainer.weights(dual, torch.from_numpy(slack), unused, 1.0)
        return dual.values.numpy()


_PAIRS = st.tuples(st.integers(-8, 8), st.integers(-8, 8)).map(lambda pair: np.array(pair) / 4)
_PROBLEMS = st.builds(
    QuadraticProgram, _PAIRS, st.integers(60, 120), _PAIRS, st.sampled_from([0.5, 2, 10])
)


def _no_gap(problem: QuadraticProgram, steps: int = 24) -> Comparisons:
    multipliers, (optimum, point) = problem.ascended(PrimalDual(**_ASCENT), steps), problem.solved()
    yield equal("the dual value", problem.dual(multipliers), optimum, 1e-6)
    yield equal("the Lagrangian's minimiser", problem.primal(multipliers), point[:2], 1e-5)


class StrongDuality:
    source = "Slides on duality and the dual learning algorithm"

    def checks(self) -> Checks:
        yield Check(
            "On a convex problem, dual ascent reaches the constrained optimum and its value",
            _PROBLEMS,
            _no_gap,
            wrong={"any multipliers do, such as those after one step": partial(_no_gap, steps=1)},
        )


def _priced(problem: QuadraticProgram, factor: float = 1.0) -> Comparisons:
    multipliers, step = factor * problem.ascended(PrimalDual(**_ASCENT)), np.array([1e-4, 2e-4])
    up, down = (replace(problem, levels=problem.levels + s * step).solved()[0] for s in (1, -1))
    yield equal("the optimum's slope", (up - down) / 2e-4, -multipliers @ [1, 2], 1e-3)


class Sensitivity:
    source = "Slides on resilient constrained learning"

    def checks(self) -> Checks:
        yield Check(
            "The optimum's gradient in the levels is −λ",
            _PROBLEMS,
            _priced,
            wrong={"it is −λ/2": partial(_priced, factor=0.5)},
        )


def _balanced(problem: QuadraticProgram, factor: float = 1.0) -> Comparisons:
    trainer = Resilient(**_ASCENT, cost=factor * problem.cost)
    multipliers, joint = problem.ascended(trainer), problem.solved(relax=True)[1]
    yield equal("the relaxation", trainer.relaxation(torch.tensor(multipliers)), joint[2:], 1e-5)
    yield equal("the solution", problem.primal(multipliers), joint[:2], 1e-5)
    strict = problem.ascended(PrimalDual(**_ASCENT))
    yield at_most("‖λ‖ after relaxing", np.linalg.norm(multipliers), np.linalg.norm(strict), 1e-5)


class Equilibrium:
    source = "Slides on the resilient equilibrium"

    def checks(self) -> Checks:
        yield Check(
            "Where ∇h(r) = λ, r and θ minimise loss + h(r), and λ is no longer than without r",
            _PROBLEMS,
            _balanced,
            wrong={"the same holds where 2∇h(r) = λ": partial(_balanced, factor=2.0)},
        )
