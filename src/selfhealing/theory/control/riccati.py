"""Proposition 4.2.2 and Theorem 4.2.1: optimal control of orthogonal layers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import sqrt

import numpy as np
from hypothesis import strategies as st

from selfhealing.api.claim import Check, Checks, Comparisons, Curve, Misprint, Plot, at_most, equal
from selfhealing.plugins.controllers.gains import Riccati
from selfhealing.theory.control.draws import PRICES, Array, norm, off
from selfhealing.theory.control.lemmas import alphas
from selfhealing.theory.control.linear import mostly_across
from selfhealing.theory.control.networks import (
    INVARIANCE,
    ORTHOGONAL,
    ORTHOGONAL_UNRELATED,
    Network,
    illustration,
)
from selfhealing.theory.control.optimum import ControlProblem
from selfhealing.theory.control.pid import three_terms
from selfhealing.theory.control.shipped import ControlledNetwork

_ONE_PROJECTION = (
    "Use one projection. For mutually orthogonal bases, Qᴾ + Qᴵ + Qᴰ has the eigenvalues 2 and 3, "
    "so it is no projection and it moves clean states."
)


@dataclass(frozen=True)
class Horizon:
    c: float
    depth: int


def _matrix_equation(network: Network, late: int = 0) -> Comparisons:
    values, _ = ControlProblem.of(network).riccati()
    lambdas = np.array(Riccati(c=network.c).lambdas(network.depth)[late:][: network.depth])
    yield equal("an entry of Pₜ", values[:-1], lambdas[:, None, None] * off(network.bases) / 2)


def _whole_program(network: Network, controller: str = "riccati") -> Comparisons:
    problem = ControlProblem.of(network)
    best, first = problem.brute_force(), Riccati(c=network.c).lambdas(network.depth)[0]
    yield equal(
        "an entry of the controls",
        ControlledNetwork(network, controller, fitted=True).controls,
        best,
    )
    yield equal("the least cost", problem.cost(best), first * network.parts[0] / 2)


def _fixed_point(case: Horizon, four: float = 4, sign: int = 1) -> Comparisons:
    c, lambdas = case.c, np.array(Riccati(c=case.c).lambdas(case.depth))
    limit = (sqrt(1 + four * c) - 1) / 2
    yield at_most("λₜ₊₁", lambdas[::sign][1:], lambdas[::sign][:-1])
    yield at_most("λ₀", lambdas[0], limit)
    rate = (c / (1 + c)) ** 2  # the recursion's largest slope
    yield at_most("λ₀'s distance from the limit", limit - lambdas[0], limit * rate**case.depth)
    yield equal("λ₀ of 400 layers", Riccati(c=c).lambdas(400)[0], limit)


def _by_eigenvalue(problem: ControlProblem, rescaled: bool = True) -> Comparisons:
    values, vectors = np.linalg.eigh(off(problem.bases[0]).sum(0))
    depth, (costs, gains) = len(problem.layers), problem.riccati()
    controllers = [Riccati(c=problem.c / q if rescaled else problem.c) for q in values]
    predicted = np.array([each.gains(depth)[0] for each in controllers])
    yield equal("an entry of K₀", gains[0], vectors * predicted @ vectors.T)
    lambdas = values * [each.lambdas(depth)[0] for each in controllers]
    yield equal("an entry of P₀", costs[0], vectors * lambdas @ vectors.T / 2)


def _largest_gain(problem: ControlProblem) -> Comparisons:
    printed = Riccati(c=problem.c).gains(len(problem.layers))[0]
    yield equal("the largest optimal gain", norm(problem.riccati()[1][0]), printed)


def _predicted(network: Network, shares: str = "riccati", power: int = 2) -> Array:
    across, along = network.parts
    return np.asarray(np.cumprod([1, *alphas(network, shares)]) ** power * across + along)


def _error(network: Network, shares: str = "riccati", power: int = 2) -> Comparisons:
    predicted = _predicted(network, shares, power)
    yield equal(
        "the squared error", ControlledNetwork(network, "riccati", fitted=True).errors, predicted
    )


def _clean_error(problem: ControlProblem) -> Comparisons:
    _, controlled = problem.feedback(problem.riccati()[1])
    _, clean = problem.feedback(0 * problem.layers)
    yield equal("the squared error at z = 0", norm(controlled - clean) ** 2, 0)


class RiccatiLambda:
    """The optimal control is u = −(1 − αₜ)Qₜx, where:

        αₜ = c/(1 + λₜ₊₁ + c),   λₜ = (1 + λₜ₊₁)αₜ,   λ_T = 0

    With three mutually orthogonal bases and c = 1, the last control shrinks a clean state to a
    third.
    """

    source = "Proposition 4.2.2, Lemma 4.5.1"

    def checks(self) -> Checks:
        yield Check(
            "The matrix Riccati equation has the solution Pₜ = ½λₜQₜ",
            ORTHOGONAL,
            _matrix_equation,
            wrong={"λₜ₊₁ for λₜ": partial(_matrix_equation, late=1)},
        )
        yield Check(
            "The gains 1 − c/(1 + λₜ₊₁ + c) solve the whole quadratic program, at cost ½λ₀‖z⊥‖²",
            ORTHOGONAL,
            _whole_program,
            wrong={"the greedy gains": partial(_whole_program, controller="greedy")},
        )
        yield Check(
            "λ rises from the last layer to the first, towards (√(1 + 4c) − 1)/2",
            st.builds(Horizon, PRICES, st.integers(1, 50)),
            _fixed_point,
            wrong={
                "2c for 4c": partial(_fixed_point, four=2),
                "λ falls instead": partial(_fixed_point, sign=-1),
            },
        )
        yield Check(
            "With three orthogonal bases, the recursion holds in each eigenspace, with its "
            "eigenvalue q for 1",
            three_terms(orthogonal=True),
            _by_eigenvalue,
            wrong={"q = 1": partial(_by_eigenvalue, rescaled=False)},
        )
        yield Misprint(
            "The gains are optimal for mutually orthogonal P, I and D bases",
            three_terms(orthogonal=True),
            _largest_gain,
            _ONE_PROJECTION,
        )
        yield Misprint(
            "The gains are optimal for orthogonal layers, whatever the subspaces",
            ORTHOGONAL_UNRELATED,
            _whole_program,
            INVARIANCE,
        )

    def plots(self, seed: int) -> Iterator[Plot]:
        curves = []
        for c in (0.2, 1, 5, 20):
            network = illustration(seed, c, depth=12)
            whole, measured = ControlProblem.of(network), []
            for t in range(network.depth):
                start = network.products[t] @ network.z
                rest = replace(whole, layers=whole.layers[t:], bases=whole.bases[t:], start=start)
                measured.append(2 * rest.cost(rest.brute_force()) / network.parts[0])
            predicted = Riccati(c=c).lambdas(network.depth)[:-1]
            curves.append(Curve(f"c = {c}", range(network.depth), predicted, measured))
        caption = "λ by layer: the recursion, and the least cost from that layer on by brute force."
        yield Plot(caption, "layer", "λ", curves)


class RiccatiError:
    source = "Theorem 4.2.1"

    def checks(self) -> Checks:
        says = "With orthogonal layers, the squared error is α₀²⋯αₜ₋₁²‖z⊥‖² + ‖z∥‖²"
        wrong = {
            "αₛ not squared": partial(_error, power=1),
            "the greedy α for αₛ": partial(_error, shares="greedy"),
        }
        yield Check(says, ORTHOGONAL, _error, wrong)
        yield Misprint(
            f"{says}, for mutually orthogonal P, I and D bases",
            three_terms(orthogonal=True),
            _clean_error,
            _ONE_PROJECTION,
        )
        yield Misprint(f"{says}, whatever the subspaces", ORTHOGONAL_UNRELATED, _error, INVARIANCE)

    def plots(self, seed: int) -> Iterator[Plot]:
        network, curves = mostly_across(illustration(seed, c=5)), []
        for controller in ("greedy", "riccati"):
            measured = ControlledNetwork(network, controller, fitted=True).errors.tolist()
            predicted = _predicted(network, controller).tolist()
            curves.append(Curve(controller, range(len(measured)), predicted, measured))
        yield Plot(
            "Error by depth under both controllers, at c = 5.",
            "layer",
            "squared error",
            curves,
            "y",
        )
