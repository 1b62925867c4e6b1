"""The generated cases meet the assumptions, and the reference answers are right."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.stats import beta

from selfhealing._internal.registry.lookup import build
from selfhealing.api.claim import Illustrated, equal
from selfhealing.theory.control.draws import norm
from selfhealing.theory.control.manifolds import curved
from selfhealing.theory.control.margin import allowance, expectation
from selfhealing.theory.control.networks import INVERTIBLE, ORTHOGONAL
from selfhealing.theory.control.nonlinear import remainder_bound
from selfhealing.theory.control.tangent import _displaced
from selfhealing.theory.search import search


def sample(strategy, count=100):
    cases = []
    found = search(strategy, lambda case: cases.append(case) or [], count, "0")
    assert (found.crash, len(cases)) == ("", count)
    return cases


@pytest.mark.parametrize("strategy", [ORTHOGONAL, INVERTIBLE])
def test_networks_are_invariant_and_reach_the_edges(strategy):
    networks = sample(strategy, 300)
    assert all(each.invariant for each in networks)
    for edge in (
        lambda each: each.c == 0,
        lambda each: each.depth == 1,
        lambda each: each.bases.shape[2] == 0,
        lambda each: each.bases.shape[2] == each.size,
    ):
        assert 0 < sum(map(edge, networks)) < 2 / 3 * len(networks)


def test_hessians_are_within_their_bounds():
    random, step, shares = np.random.default_rng(0), 1e-3, []
    for case in sample(curved(INVERTIBLE)):
        for bend in [case.bends[0], case.manifolds[0].bend]:
            y, z = random.standard_normal((2, bend.weights.shape[1]))
            second = (bend(y + step * z) - 2 * bend(y) + bend(y - step * z)) / step**2
            first = (bend(y + step * z) - bend(y - step * z)) / (2 * step)
            assert bend.jacobian(y) @ z == pytest.approx(first, abs=1e-3)
            assert norm(second) <= bend.bound * (z @ z) + 1e-6
            shares.append(norm(second) / (bend.bound * (z @ z) + 1e-6))
    assert max(shares) > 0.9


def test_the_control_on_a_manifold_matches_a_general_optimiser():
    for case in sample(_displaced(), 40):
        manifold, c = case.manifold, max(case.c, 0.1)

        def loss(u, manifold=manifold, c=c, z=case.z):
            f = (z + u) @ manifold.normal - manifold.bend((z + u) @ manifold.tangent)
            return f @ f + c * u @ u

        state = manifold.point + case.z
        best = minimize(loss, 0 * state, tol=1e-10).x
        assert manifold.minimiser(state, c) - state == pytest.approx(best, abs=1e-5)


def test_the_remainder_bound_is_the_printed_sum():
    for case in sample(curved(ORTHOGONAL), 30):
        across, along = case.linear.parts
        sigma, bend, depth = case.manifolds[0].bend.bound, case.bends[0].bound, case.linear.depth
        k = 4 * sigma * (1 + 2 * sigma) + 2 * bend
        deltas = [case.linear.alpha ** (2 * i) * across + along for i in range(depth)]
        printed = sum(delta * k * (1 + k) ** (depth - 1 - i) for i, delta in enumerate(deltas))
        assert remainder_bound(case)[-1] == pytest.approx(printed)


@pytest.mark.parametrize(("size", "rank"), [(2, 1), (5, 2), (16, 15)])
def test_the_exact_margin_ratio_matches_quadrature(size, rank):
    exact = beta(rank / 2, (size - rank) / 2).expect(np.sqrt)
    assert expectation(size, rank) == pytest.approx(exact)
    assert allowance(size, rank) < 0.04


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("linear-error", 1e-9),
        ("riccati-lambda", 1e-9),
        ("riccati-error", 1e-9),
        ("margin-ratio", 0.02),
        ("nonlinear-error", 1e-4),
    ],
)
def test_plotted_measurements_lie_on_their_predictions(name, tolerance):
    claim = build("claim", name, Illustrated)
    curves = [c for plot in claim.plots(0) for c in plot.curves if c.measured is not None]
    assert curves
    assert all(equal("", each.measured, each.predicted, tolerance).holds for each in curves)
