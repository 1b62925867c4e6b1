"""Proposition 4.2.1, and how optimal control compares with greedy control."""

from functools import partial

import numpy as np
from hypothesis import strategies as st

from selfhealing.api.claim import Check, Checks, Comparisons, Misprint, at_most, equal
from selfhealing.theory.control.linear import squared_bound
from selfhealing.theory.control.networks import (
    INVERTIBLE,
    INVERTIBLE_UNRELATED,
    ORTHOGONAL,
    Network,
)
from selfhealing.theory.control.optimum import ControlProblem
from selfhealing.theory.control.pid import three_terms
from selfhealing.theory.control.shipped import ControlledNetwork


def _solves(problem: ControlProblem, factor: float = 2) -> Comparisons:
    (values, gains), best = problem.riccati(factor), problem.brute_force()
    yield equal("an entry of the controls", problem.feedback(gains)[0], best)
    yield equal("the least cost", problem.cost(best), problem.start @ values[0] @ problem.start)


def _solves_with_history(problem: ControlProblem) -> Comparisons:
    printed, _ = problem.feedback(problem.riccati()[1])
    least = problem.cost(problem.brute_force(history=True), history=True)
    yield at_most("the cost of Equation 4.6", problem.cost(printed, history=True), least)


def _shipped(network: Network, controller: str = "lqr") -> Comparisons:
    loop, problem = ControlledNetwork(network, controller, fitted=True), ControlProblem.of(network)
    best = problem.brute_force()
    yield equal("the cost", loop.cost, problem.cost(best))
    yield equal("an entry of K", np.eye(network.size) - loop.kept, problem.riccati()[1])
    if network.c:  # free control has many minimisers
        yield equal("an entry of the controls", loop.controls, best)


def _cheaper(network: Network, controller: str = "lqr") -> Comparisons:
    yield at_most(
        "the cost",
        ControlledNetwork(network, controller).cost,
        ControlledNetwork(network, "greedy").cost,
    )


def _closer(network: Network, first: str = "lqr", second: str = "greedy") -> Comparisons:
    errors = ControlledNetwork(network, first).errors, ControlledNetwork(network, second).errors
    yield at_most("the squared error", errors[0][1:], errors[1][1:])


def _within_greedy_bound(network: Network) -> Comparisons:
    yield at_most(
        "the squared error", ControlledNetwork(network, "lqr").errors, squared_bound(network)
    )


def _sheared(shear: int, squeeze: int, amplification: int, c: int) -> Network:
    """A shear, its inverse, and an amplifier that makes control between the first two pay."""
    first, identity = np.array([[1, shear], [0, 1 / squeeze]]), np.eye(2)
    layers = np.array([first, np.linalg.inv(first), 10.0**amplification * identity, identity])
    return Network(layers, np.tile(identity[:, :1], (4, 1, 1)), 10.0**c, np.zeros(2), identity[1])


class RiccatiEquation:
    """At c = 0, the inverse in the gains is a pseudo-inverse."""

    source = "Proposition 4.2.1"

    def checks(self) -> Checks:
        yield Check(
            "Without past states in the loss, Equations 4.5 and 4.6 give the least cost and "
            "the best controls",
            three_terms(orthogonal=False),
            _solves,
            wrong={"θᵀPθ for 2θᵀPθ": partial(_solves, factor=1)},
        )
        yield Check(
            "The lqr controller has the gains of Equation 4.6 and the least cost",
            INVERTIBLE | INVERTIBLE_UNRELATED,
            _shipped,
            wrong={"the riccati controller does": partial(_shipped, controller="riccati")},
        )
        yield Misprint(
            "Equation 4.6 minimises the loss of Equation 4.3",
            three_terms(orthogonal=False),
            _solves_with_history,
            "Leave the sum of past states and the previous state out of the loss.",
        )


class OptimalAgainstGreedy:
    """Theorem 3.4.1's bound doesn't cover optimal control, even with invariance.

    Take the layers [[1, 2], [0, ½]], its inverse, 100·I and I, the subspace e₁, z = e₂ and c =
    10,000. The squared error at layer 2 is 1.39, and the bound is 1.09.
    """

    source = "Section 3.4.1"

    def checks(self) -> Checks:
        yield Check(
            "Optimal control costs no more than greedy control",
            INVERTIBLE | INVERTIBLE_UNRELATED,
            _cheaper,
            wrong={
                "nor does the riccati controller": partial(_cheaper, controller="riccati"),
                "nor does it leave more error": _closer,
            },
        )
        yield Check(
            "With orthogonal layers, optimal control leaves no more error than greedy control",
            ORTHOGONAL,
            partial(_closer, first="riccati"),
            wrong={"the other way round": partial(_closer, first="greedy", second="riccati")},
        )
        yield Misprint(
            "The bound of Theorem 3.4.1 also holds for optimal control",
            st.builds(
                _sheared, st.integers(1, 3), st.integers(1, 4), st.integers(0, 4), st.integers(0, 6)
            ),
            _within_greedy_bound,
            "Compare costs, or assume orthogonal layers that map each subspace onto the next.",
        )
