"""Theorem 3.4.1: the error of a linear network under greedy control."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from selfhealing.api.claim import Check, Checks, Comparisons, Curve, Misprint, Plot, at_most, equal
from selfhealing.theory.control.draws import Array, off
from selfhealing.theory.control.networks import (
    INVARIANCE,
    INVERTIBLE,
    ORTHOGONAL,
    ORTHOGONAL_UNRELATED,
    Network,
    illustration,
)
from selfhealing.theory.control.shipped import ControlledNetwork


def distortion(products: Array) -> Array:
    """(1 + κ(θ)²)‖I − θᵀθ‖ for each matrix θ."""
    squares = np.linalg.svd(products, compute_uv=False) ** 2
    return np.asarray((1 + squares[:, 0] / squares[:, -1]) * np.abs(1 - squares).max(1))


def growth(network: Network) -> Array:
    """‖θₜ₋₁⋯θ₀‖ for t = 0 to T."""
    return np.asarray(np.linalg.norm(network.products, 2, axis=(1, 2)))


def bound_terms(network: Network) -> Array:
    """The four terms that the bound sums, before growth, as rows over t = 0 to T."""
    alpha, (across, along) = network.alpha, network.parts
    t = np.arange(network.depth + 1)
    gamma = np.maximum.accumulate(distortion(network.products))
    drift = gamma * (alpha - alpha ** np.maximum(t, 1))  # γ₀ is 0
    whole = across + along
    return np.array([alpha ** (2 * t) * across, along + 0 * t, drift**2 * whole, 2 * drift * whole])


def squared_bound(network: Network) -> Array:
    """The theorem's bound on the squared error, for t = 0 to T."""
    return np.asarray(growth(network) ** 2 * bound_terms(network).sum(0))


def _exact(network: Network, late: int = 0) -> Array:
    across, along = network.parts
    return np.asarray(network.alpha ** (2 * (np.arange(network.depth + 1) + late)) * across + along)


def _equality(network: Network, late: int = 0) -> Comparisons:
    loop = ControlledNetwork(network, "greedy", fitted=True)
    yield equal("the squared error", loop.errors, _exact(network, late))
    after = loop.leaving - network.products[:-1] @ network.clean
    yield equal("the squared error after control", np.sum(after**2, 1), _exact(network, 1)[:-1])


def _inequality(network: Network, terms: int = 4, power: int = 2) -> Comparisons:
    bound = growth(network) ** power * bound_terms(network)[:terms].sum(0)
    errors = ControlledNetwork(network, "greedy", fitted=True).errors
    for t in range(1, network.depth + 1):
        yield at_most(f"the squared error at layer {t}", errors[t], bound[t])


def mostly_across(network: Network) -> Network:
    """`network` with ‖z⊥‖ = 1 and ‖z∥‖ = 0.01, which shows the decay and where it ends."""
    across = off(network.bases[0]) @ network.z
    return replace(network, z=across / np.linalg.norm(across) + network.bases[0][:, 0] / 100)


class LinearError:
    """Greedy control never touches z∥, and after control t the squared error is α²ᵗ⁺²‖z⊥‖² + ‖z∥‖².

    With any invertible layers, and θ̄ₜ = θₜ₋₁⋯θ₀, the squared error is at most

        ‖θ̄ₜ‖² (α²ᵗ‖z⊥‖² + ‖z∥‖² + (g² + 2g)‖z‖²)
        g = γₜ(α − αᵗ),   γₜ = max over s ≤ t of (1 + κ(θ̄ₛ)²)‖I − θ̄ₛᵀθ̄ₛ‖

    Both are checked through `heal`, on an `nn.Sequential` with fitted `pca` subspaces.

    Without invariance, identity layers with the subspaces e₁ and then e₂, z = e₂ and c = 1 leave a
    squared error of 0.25, where Theorem 3.4.1 gives 0.0625.
    """

    source = "Theorem 3.4.1"

    def checks(self) -> Checks:
        yield Check(
            "With orthogonal layers, the squared error before control t is α²ᵗ‖z⊥‖² + ‖z∥‖²",
            ORTHOGONAL,
            _equality,
            wrong={"t + 1 for t in the exponent": partial(_equality, late=1)},
        )
        yield Check(
            "With invertible layers, the squared error is within the bound with γₜ",
            INVERTIBLE,
            _inequality,
            wrong={
                "the bound without its γₜ terms": partial(_inequality, terms=2),
                "the layers' norm not squared": partial(_inequality, power=1),
            },
        )
        yield Misprint(
            "The error is α²ᵗ‖z⊥‖² + ‖z∥‖² at most for orthogonal layers, whatever the subspaces",
            ORTHOGONAL_UNRELATED,
            _inequality,
            INVARIANCE,
        )

    def plots(self, seed: int) -> Iterator[Plot]:
        curves = []
        for c in (0.2, 1, 5):
            network = mostly_across(illustration(seed, c))
            measured = ControlledNetwork(network, "greedy", fitted=True).errors.tolist()
            curves.append(
                Curve(f"c = {c}", range(len(measured)), _exact(network).tolist(), measured)
            )
        caption = "Error by depth under greedy control: it decays to ‖z∥‖² = 0.0001."
        yield Plot(caption, "layer", "squared error", curves, log="y")
