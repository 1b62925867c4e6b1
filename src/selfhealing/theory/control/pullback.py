"""Projections pulled back through layers: Pₜˢ⁺¹ = θ⁻¹Pₜˢθ, with θ = θₜ₋ₛ₋₁."""

from collections.abc import Callable
from functools import partial

import numpy as np

from selfhealing.api.claim import Check, Checks, Comparisons, Misprint, at_most, equal
from selfhealing.theory.control.draws import Array, norm
from selfhealing.theory.control.linear import distortion
from selfhealing.theory.control.networks import (
    INVARIANCE,
    INVERTIBLE,
    ORTHOGONAL,
    ORTHOGONAL_UNRELATED,
    Network,
)
from selfhealing.theory.control.shipped import ControlledNetwork


def pulled_back(loop: ControlledNetwork) -> Array:
    """Pₜᵗ for each t: the projection at t, as the input space sees it."""
    products = loop.network.products[:-1]
    return np.asarray(np.linalg.solve(products, loop.projections @ products))


def _projects(network: Network, transposed: bool = False) -> Comparisons:
    for t, pulled in enumerate(ControlledNetwork(network, "greedy").projections):
        for layer, basis in zip(network.layers[:t][::-1], network.bases[:t][::-1], strict=True):
            pulled = (layer.T if transposed else np.linalg.inv(layer)) @ pulled @ layer
            yield equal("an entry of P²", pulled @ pulled, pulled)
            yield equal("the rank", np.trace(pulled), basis.shape[1])
            yield equal("an entry of PV", pulled @ basis, basis)


def _unchanged(network: Network, unpulled: bool = False) -> Comparisons:
    loop = ControlledNetwork(network, "riccati")
    pulled = loop.projections if unpulled else pulled_back(loop)
    yield equal("an entry of Pₜᵗ", pulled, loop.projections[0])


def _near(network: Network, share: float = 1) -> Comparisons:
    pulled = pulled_back(ControlledNetwork(network, "greedy"))
    for each, bound in zip(pulled, distortion(network.products), strict=False):
        yield at_most("‖Pₛˢ − P₀‖", norm(each - pulled[0]), share * bound)


_PROJECTS = Check(
    "Pₜˢ is a projection onto subspace t − s",
    INVERTIBLE,
    _projects,
    wrong={"θᵀ for θ⁻¹": partial(_projects, transposed=True)},
)


def _unrelated(says: str, test: Callable[[Network], Comparisons]) -> Misprint[Network]:
    return Misprint(f"{says}, whatever the subspaces", ORTHOGONAL_UNRELATED, test, INVARIANCE)


class PullbackRange:
    source = "Lemma 3.7.2"

    def checks(self) -> Checks:
        yield _PROJECTS
        yield _unrelated(_PROJECTS.says, _projects)


class PullbackDistance:
    source = "Lemma 3.7.5, Corollary 3.7.1"

    def checks(self) -> Checks:
        says = "‖Pₛˢ − P₀‖ ≤ (1 + κ(θ)²)‖I − θᵀθ‖ for θ = θₛ₋₁⋯θ₀"
        yield Check(says, INVERTIBLE, _near, {"a fifth of the bound": partial(_near, share=0.2)})
        yield _unrelated(f"Corollary 3.7.1: {says}", _near)


class PullbackOrthogonal:
    source = "Lemma 4.5.3"

    def checks(self) -> Checks:
        yield _PROJECTS
        says = "With orthogonal layers, Pₜᵗ = P₀"
        yield Check(says, ORTHOGONAL, _unchanged, {"Pₜ = P₀": partial(_unchanged, unpulled=True)})
        yield _unrelated(says, _unchanged)
