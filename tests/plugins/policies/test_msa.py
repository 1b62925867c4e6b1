"""Algorithm 3 against autograd through the whole horizon, and against known rates."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from selfhealing.api.classifier import Classifier
from selfhealing.datasets.tables.blobs import TwoBlobs
from selfhealing.plugins.policies.msa import SuccessiveApproximation, Surrogate, forward

START, NO_INFLUX = torch.tensor([0.6, 0.4]), torch.zeros(4, 2)


@pytest.fixture
def f():
    rates = torch.tensor([[-0.5, 3.0], [0.0, 1.0]])
    users = TwoBlobs(size=80).table().train
    return Surrogate(Classifier((2, 2)), users, torch.tensor([40, 40]), 0.1, rates)


def value(f, start, weights):
    return forward(f, start, weights, NO_INFLUX)[-1].log().sum()


def test_the_adjoint_is_the_slope_of_the_terminal_value(f):
    weights, start = torch.randn(4, 6), START.clone().requires_grad_()
    found, adjoint = SuccessiveApproximation(trust=1e6).sweep(f, START, weights, NO_INFLUX)
    torch.testing.assert_close(found, weights, atol=1e-3, rtol=0)
    (slope,) = torch.autograd.grad(value(f, start, weights), start)
    torch.testing.assert_close(adjoint, slope, atol=1e-4, rtol=1e-2)


def test_sweeps_reach_the_optimum_of_descent_on_the_whole_horizon(f):
    weights = direct = torch.zeros(4, 6) + torch.tensor([0, 0.3, 0, 0, 0, 0])
    for _ in range(3):
        policy = SuccessiveApproximation(trust=0, iterations=20)
        weights = policy.sweep(f, START, weights, NO_INFLUX)[0]
    optimiser = torch.optim.Adam([direct := direct.clone().requires_grad_()], 0.1)
    for _ in range(100):
        optimiser.zero_grad()
        (-value(f, START, direct)).backward()
        optimiser.step()
    assert value(f, START, weights) >= value(f, START, direct) - 0.01


def test_the_surrogate_recovers_the_system_that_made_the_densities(f):
    weights, influx = torch.randn(30, 6), torch.zeros(30, 2)
    influx[10, 1] = 0.5
    densities = forward(f, START, weights, influx)
    played = SimpleNamespace(densities=densities[:, None], weights=weights)
    fitted = replace(f, rates=torch.zeros(2, 2)).refitted(played, influx)
    torch.testing.assert_close(
        forward(fitted, START, weights, influx), densities, atol=0.01, rtol=0
    )
