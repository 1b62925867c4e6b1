"""Pontryagin's conditions, for the Hamiltonian H = pₜ₊₁·Fₜ(xₜ + uₜ) − running loss."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from hypothesis import strategies as st
from torch import Tensor

from selfhealing.api.claim import Check, Checks, Comparisons, Misprint, at_most, equal
from selfhealing.theory.control.draws import SAMPLERS, Array, off
from selfhealing.theory.control.networks import INVERTIBLE_UNRELATED, Network
from selfhealing.theory.control.shipped import ControlledNetwork


@dataclass(frozen=True)
class Steered:
    """xₜ₊₁ = tanh(θₜ(xₜ + uₜ)) under controls that need not be optimal."""

    network: Network
    controls: Array


@dataclass(frozen=True)
class Scalar:
    """Two sites on a line, x₁ = tanh(weight·(x₀ + u₀)), with the embedding {0} at both."""

    weight: float
    start: float
    c: float


def _costates(jacobians: Array, bases: Array, leaving: Array, sign: int = 1) -> Array:
    """p₀ to p_T by Equation 3.9: pₜ = ∇ₓH and p_T = 0."""
    costates = [0 * leaving[0]]
    for jacobian, basis, state in zip(jacobians[::-1], bases[::-1], leaving[::-1], strict=True):
        costates.append(jacobian.T @ costates[-1] - sign * off(basis) @ state)
    return np.array(costates[::-1])


def _maximised(network: Network, controller: str = "lqr", ahead: int = 1) -> Comparisons:
    """H is concave in u here, so it is greatest exactly where its gradient is zero."""
    loop = ControlledNetwork(network, controller)
    costates = _costates(network.layers, network.bases, loop.leaving)
    for t, (layer, basis) in enumerate(zip(network.layers, network.bases, strict=True)):
        loss_gradient = off(basis) @ loop.leaving[t] + network.c * loop.controls[t]
        yield equal(
            f"an entry of ∇ᵤH at site {t}", layer.T @ costates[t + ahead] - loss_gradient, 0
        )


def _gradient(case: Steered, sign: int = 1, slopes: bool = True) -> Comparisons:
    network, controls = case.network, torch.tensor(case.controls, requires_grad=True)
    state, states = torch.tensor(network.z), list[Tensor]()
    with torch.enable_grad():
        cost = network.c * controls.square().sum() / 2
        for layer, basis, control in zip(network.layers, network.bases, controls, strict=True):
            states.append(state + control)
            cost = cost + (torch.tensor(off(basis)) @ states[-1]).square().sum() / 2
            state = torch.tanh(torch.tensor(layer) @ states[-1])
        (by_autograd,) = torch.autograd.grad(cost, controls)
    leaving = torch.stack(states).detach().numpy()
    slope = 1 - np.tanh(network.layers @ leaving[..., None]) ** 2 if slopes else 1
    # ∇ᵤH = ∇ₓH − cu, since x and u enter all but the price of control as their sum.
    costates = _costates(slope * network.layers, network.bases, leaving, sign)
    yield equal("an entry of ∇ᵤH", costates[:-1] - network.c * case.controls, -by_autograd.numpy())


def _global_maximum(case: Scalar) -> Comparisons:
    weight, c = case.weight, case.c
    ahead = c / (1 + c)  # under its best control, the last site costs ½·ahead·x₁²
    moved = np.linspace(-case.start, case.start, 20_001)  # x₀ + u₀ for every u₀ worth trying
    loss, following = (moved**2 + c * (moved - case.start) ** 2) / 2, np.tanh(weight * moved)
    best = np.argmin(loss + ahead * following**2 / 2)
    hamiltonian = -ahead * following[best] * following - loss
    yield at_most("H at another control", hamiltonian.max(), hamiltonian[best], tolerance=1e-3)


@st.composite
def _steered(draw: st.DrawFn) -> Steered:
    network = draw(INVERTIBLE_UNRELATED)
    return Steered(network, draw(SAMPLERS).array(network.depth, network.size))


class MaximumPrinciple:
    """H = pₜ₊₁·Fₜ(x + u) − running loss, where p are the costates of Equation 3.9.

    With x₁ = tanh(5(x₀ + u₀)), the embedding {0}, x₀ = 1 and c = 1, H is −0.50 at the optimum and
    −0.44 elsewhere.
    """

    source = "Equations 3.8–3.10"

    def checks(self) -> Checks:
        yield Check(
            "With linear layers, the optimal controls maximise each Hamiltonian",
            INVERTIBLE_UNRELATED,
            _maximised,
            wrong={"so do the greedy controls": partial(_maximised, controller="greedy")},
        )
        yield Check(
            "With smooth layers, ∇ᵤH is minus the cost's gradient, so it is zero at an optimum",
            _steered(),
            _gradient,
            wrong={
                "the running loss added to H": partial(_gradient, sign=-1),
                "costates that skip the activation": partial(_gradient, slopes=False),
            },
        )
        yield Misprint(
            "The optimal control at site t maximises H with the costate pₜ",
            INVERTIBLE_UNRELATED,
            partial(_maximised, ahead=0),
            "Use pₜ₊₁, as the definition of H and Algorithm 1 do.",
        )
        yield Misprint(
            "With any layers, the optimal control maximises H over all controls",
            st.builds(
                Scalar,
                st.sampled_from([1, 2, 5, 10]),
                st.integers(1, 8).map(lambda halves: halves / 2),
                st.sampled_from([1, 0.5, 2]),
            ),
            _global_maximum,
            "Unless H is concave in u, a discrete-time optimum is only a stationary point.",
        )
