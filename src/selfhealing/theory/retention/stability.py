"""Proposition 5.3.1: the stability of λ = 1 in the shipped surrogate."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from torch import Tensor

from selfhealing.api.claim import Check, Checks, Comparisons, Misprint, equal
from selfhealing.plugins.policies.surrogate import DensityModel
from selfhealing.plugins.policies.worst_case import worst_case
from selfhealing.theory.control.draws import SEEDS, Array


@dataclass(frozen=True)
class SigmoidRate:
    """The paper's form of g and h: sigmoid(level − slope·κ)."""

    level: float
    slope: float

    def __call__(self, risk: Tensor) -> Tensor:
        return (self.level - self.slope * risk).sigmoid()


@dataclass(frozen=True)
class DensitySystem:
    """Staying is h(κ) = exp(−slope·(κ − mean loss)), so that h = 1 and h′ = −slope at λ = 1."""

    losses: Array
    """(groups, users)"""
    joining: SigmoidRate
    slope: float

    def step(self, densities: Tensor) -> Tensor:
        losses = torch.tensor(self.losses)
        surrogate = DensityModel(self.joining, lambda k: (self.slope * (losses.mean(1) - k)).exp())
        return surrogate(densities, worst_case(losses, torch.ones_like(losses), densities))

    @property
    def full(self) -> Tensor:
        return torch.ones(len(self.losses), dtype=torch.float64)

    def predicted(self, factor: float = 2**0.5) -> Array:
        """1 − g − √2·σ·h′ for each group."""
        joining = self.joining(torch.tensor(self.losses.mean(1))).numpy()
        return np.asarray(1 - joining + factor * self.losses.std(1) * self.slope)

    def spectrum(self) -> Array:
        jacobian = torch.autograd.functional.jacobian(self.step, self.full)
        return np.sort(np.linalg.eigvals(jacobian.numpy()).real)


@st.composite
def _systems(draw: st.DrawFn) -> DensitySystem:
    shape = draw(st.integers(1, 3)), draw(st.integers(2, 5))
    losses = np.random.default_rng(draw(SEEDS)).random(shape).round(2)
    joining = SigmoidRate(draw(st.integers(-3, 3)), draw(st.integers(1, 4)))
    return DensitySystem(losses, joining, draw(st.integers(1, 20)) / 10)


def _spectrum(system: DensitySystem, factor: float = 2**0.5) -> Comparisons:
    yield equal("an eigenvalue", system.spectrum(), np.sort(system.predicted(factor)))


def _settles(system: DensitySystem, factor: float = 2**0.5) -> Comparisons:
    nudge = 1e-8
    gap = (1 - system.step(system.step(system.full - nudge))).numpy()
    yield equal(
        "a small gap's growth in two steps", gap / nudge, system.predicted(factor) ** 2, 1e-4
    )


def _threshold(losses: Array, density: float) -> float:
    """η*, by a direct search of Equation 5.13."""
    factor = np.sqrt(2 * (1 / density - 1) ** 2 + 1)
    found = minimize_scalar(
        lambda eta: factor * np.sqrt(np.mean(np.maximum(losses - eta, 0) ** 2)) + eta,
        bounds=(-1e4, losses.max()),
    )
    return float(found.x)


def _printed(system: DensitySystem) -> Comparisons:
    rates = np.array([(_threshold(x, 0.995) - _threshold(x, 0.99)) / 0.005 for x in system.losses])
    shape = 1 - system.losses.mean(1) / np.sqrt(np.mean(system.losses**2, 1) + 1e-300)
    printed = (-system.slope * rates * shape).max()
    yield equal("the largest eigenvalue", system.spectrum().max(), printed, 0.1)


def _sigmoid(system: DensitySystem) -> Comparisons:
    surrogate = DensityModel(system.joining, SigmoidRate(3.0, system.slope))
    moved = surrogate(system.full, torch.tensor(system.losses.mean(1)))
    yield equal("the density after λ = 1", moved.numpy(), 1.0)


class Stability:
    """The surrogate is λ′ = g(κ)(1 − λ) + h(κ)λ, for a group of density λ and risk κ.

    g is the chance that an absent user joins, h is the chance that a present one stays, and σ is
    the standard deviation of the loss Φ. The derivative is taken from the left.
    """

    source = "Proposition 5.3.1"

    def checks(self) -> Checks:
        yield Check(
            "Where h = 1, the Jacobian at λ = 1 has the eigenvalues 1 − g − √2·σ·h′",
            _systems(),
            _spectrum,
            wrong={"σ for √2·σ": partial(_spectrum, factor=1)},
        )
        yield Check(
            "A small gap below λ = 1 is multiplied by that number, so it closes if that is below 1",
            _systems(),
            _settles,
            wrong={"1 − g alone": partial(_settles, factor=0)},
        )
        yield Misprint(
            "Near λ = 1, the largest eigenvalue is max h′·∂η*/∂λ·(1 − E[Φ]/√E[Φ²])",
            _systems(),
            _printed,
            correction="η* tends to −∞, not 0. Use 1 − g − √2·σ·h′, with σ the losses' deviation",
        )
        yield Misprint(
            "λ = 1 is an equilibrium when g and h are sigmoids",
            _systems(),
            _sigmoid,
            correction="It is one only where h = 1, which no sigmoid reaches",
        )
