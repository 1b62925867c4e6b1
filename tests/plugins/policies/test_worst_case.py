"""The χ² worst-case loss against known values and a direct search of its dual."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar

from selfhealing.plugins.policies.worst_case import worst_case


def test_two_equally_likely_losses_have_their_known_worst_case():
    found = worst_case(torch.tensor([0.0, 1.0]), torch.ones(2), torch.tensor(2 / 3))
    assert found.item() == pytest.approx(0.5 + 0.5 * 0.5**0.5)


def test_a_batch_with_padding_matches_a_search_over_eta():
    losses = torch.rand(6, 3, 200, dtype=torch.float64) ** 3
    weights = torch.randint(3, (3, 200)).double()
    densities = torch.linspace(0.05, 0.95, 18, dtype=torch.float64).view(6, 3)
    found = worst_case(losses, weights, densities)
    for step, group in np.ndindex(6, 3):
        factor = (2 * (1 / densities[step, group].item() - 1) ** 2 + 1) ** 0.5

        values, counts = losses[step, group].numpy(), weights[group].numpy()

        def dual(eta, values=values, counts=counts, factor=factor):
            return factor * np.average((values - eta).clip(0) ** 2, weights=counts) ** 0.5 + eta

        best = minimize_scalar(dual, bounds=(-20, 1), options={"xatol": 1e-10}).fun
        assert found[step, group].item() == pytest.approx(best, abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("values", [[0.1, 0.7, 0.3], [0.7, 0.7, 0.7], [0.7, 0.0, 0.7], [0.4]])
@pytest.mark.parametrize("density", [1.0, 1 - 1e-7, 0.5, 1e-4, 1e-30, 0.0])
def test_value_and_gradients_stay_finite_and_in_range(dtype, values, density):
    losses = torch.tensor(values, dtype=dtype, requires_grad=True)
    at = torch.tensor(density, dtype=dtype, requires_grad=True)
    risk = worst_case(losses, torch.ones_like(losses), at)
    by_loss, by_density = torch.autograd.grad(risk, (losses, at))
    assert np.mean(values) - 1e-6 <= risk.item() <= max(values) + 1e-6
    assert by_loss.sum().item() == pytest.approx(1, abs=1e-3)  # the worst-case distribution
    assert by_density.isfinite()
    if density < 1e-3:
        assert risk.item() == pytest.approx(max(values), abs=1e-3)


def test_at_full_density_it_is_the_mean_with_the_slope_from_the_left():
    losses, full = torch.tensor([0.0, 1.0, 3.0]), torch.tensor(1.0, requires_grad=True)
    risk = worst_case(losses, torch.ones(3), full)
    assert risk.item() == pytest.approx(4 / 3)
    slope = torch.autograd.grad(risk, full)[0].item()
    assert slope == pytest.approx(-(2**0.5) * np.std([0, 1, 3]))


def test_gradients_match_finite_differences():
    losses = torch.rand(4, 30, dtype=torch.float64, requires_grad=True)
    densities = torch.tensor([0.2, 0.5, 0.8, 0.99], dtype=torch.float64, requires_grad=True)
    weights = torch.rand(30, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x, at: worst_case(x, weights, at), (losses, densities))
