import numpy as np
import pytest
import torch
from scipy import optimize

from selfhealing.api.threat import Ball

ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}
CASES = [("linf", 0.2), ("l2", 0.7), ("l1", 1.3), ("l2", 5.0), ("l1", 20.0)]


def solved(cost, centre, norm, eps):
    """The minimum of `cost(change)` over ball and box, by SciPy, with change = up − down."""
    size = len(centre)
    cap = eps if norm == "linf" else np.inf
    limits = [(0, min(cap, room)) for room in (*(1 - centre), *centre)]
    slack = {"linf": lambda z: 1.0, "l1": lambda z: eps - z.sum(), "l2": lambda z: eps**2 - z @ z}
    return optimize.minimize(
        lambda z: cost(z[:size] - z[size:]),
        np.zeros(2 * size),
        bounds=limits,
        constraints={"type": "ineq", "fun": slack[norm]},
        method="SLSQP",
        options={"ftol": 1e-12, "maxiter": 500},
    ).fun


@pytest.fixture
def centre():
    return (1.4 * torch.rand(8, 6, dtype=torch.float64) - 0.2).clamp(0, 1)


def assert_inside(points, centre, norm, eps):
    assert (torch.linalg.vector_norm(points - centre, ORDERS[norm], dim=1) <= eps + 1e-9).all()
    assert points.min() >= -1e-12
    assert points.max() <= 1 + 1e-12


@pytest.mark.parametrize(("norm", "eps"), CASES)
def test_furthest_is_the_optimum_of_a_linear_program(centre, norm, eps):
    slope = torch.randn_like(centre)
    points = Ball(norm=norm, eps=eps).around(centre, (0, 1)).furthest(slope)
    assert_inside(points, centre, norm, eps)
    for point, start, g in zip(points.numpy(), centre.numpy(), slope.numpy(), strict=True):
        best = -solved(lambda change, g=g: -g @ change, start, norm, eps)
        assert g @ (point - start) == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize(("norm", "eps"), CASES)
def test_project_is_the_nearest_feasible_point(centre, norm, eps):
    wanted = torch.randn_like(centre)
    points = Ball(norm=norm, eps=eps).around(centre, (0, 1)).project(centre + wanted)
    assert_inside(points, centre, norm, eps)
    for point, start, v in zip(points.numpy(), centre.numpy(), wanted.numpy(), strict=True):
        least = solved(lambda change, v=v: ((change - v) ** 2).sum(), start, norm, eps)
        assert ((point - start - v) ** 2).sum() == pytest.approx(least, abs=1e-4)


@pytest.mark.parametrize("norm", ORDERS)
def test_a_zero_direction_stays_at_the_centre(centre, norm):
    region = Ball(norm=norm, eps=0.5).around(centre.float(), (0, 1))
    assert region.furthest(torch.zeros_like(region.centre)).equal(region.centre)


@pytest.mark.parametrize("typed", ["Linf", "L_inf", "inf", "L∞", float("inf")])
def test_a_norm_may_be_spelt_as_people_do(typed):
    assert Ball(norm=typed, eps="8/255") == Ball(norm="linf", eps=8 / 255)
