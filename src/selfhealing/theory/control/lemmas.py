"""The lemmas behind Theorems 3.4.1 and 4.2.1, which run in parallel for two controllers."""

from functools import partial, reduce

import numpy as np

from selfhealing.api.claim import Check, Checks, Comparisons, Misprint, equal
from selfhealing.plugins.controllers.gains import Riccati
from selfhealing.theory.control.draws import Array, off
from selfhealing.theory.control.networks import (
    INVARIANCE,
    INVERTIBLE,
    INVERTIBLE_UNRELATED,
    ORTHOGONAL,
    ORTHOGONAL_UNRELATED,
    Network,
)
from selfhealing.theory.control.pullback import pulled_back
from selfhealing.theory.control.shipped import ControlledNetwork


def alphas(network: Network, controller: str, early: int = 0) -> Array:
    """α = c/(1 + c) for greedy control, and αₜ = c/(1 + λₜ₊₁ + c) for optimal control."""
    if controller == "greedy":
        return np.full(network.depth, network.alpha)
    later = Riccati(c=network.c).lambdas(network.depth)[1 - early :][: network.depth]
    return np.asarray(network.c / (1 + np.array(later) + network.c))


def _blend(shares: Array, projections: Array) -> Array:
    """αI + (1 − α)P for each α and P."""
    weights = shares[:, None, None]
    return np.asarray(weights * np.eye(projections.shape[-1]) + (1 - weights) * projections)


def _products(loop: ControlledNetwork, controller: str, backwards: bool = False) -> Array:
    """Gₜ₋₁ᵗ⁻¹⋯G₀⁰ for t = 1 to T."""
    factors = _blend(alphas(loop.network, controller), pulled_back(loop))
    order = 1 if backwards else -1
    return np.array([reduce(np.matmul, factors[: t + 1][::order]) for t in range(len(factors))])


def _gain(network: Network, controller: str, swapped: bool = False, early: int = 0) -> Comparisons:
    shares = alphas(network, controller, early)
    blend = _blend(1 - shares if swapped else shares, np.eye(network.size) - off(network.bases))
    yield equal("an entry of I − K", ControlledNetwork(network, controller).kept, blend)


def _negated_gain(network: Network) -> Comparisons:
    shares, identity = alphas(network, "riccati"), np.eye(network.size)
    printed = -(1 - shares)[:, None, None] * off(network.bases)
    yield equal("an entry of I − K", identity - printed, ControlledNetwork(network, "riccati").kept)


def _factorised(network: Network, controller: str, backwards: bool = False) -> Comparisons:
    loop = ControlledNetwork(network, controller)
    predicted = network.products[1:] @ _products(loop, controller, backwards) @ network.z
    yield equal("an entry of the deviation", loop.deviations[1:], predicted)


def _greedy_product(network: Network, late: int = 0) -> Comparisons:
    loop, alpha = ControlledNetwork(network, "greedy"), network.alpha
    s = np.arange(network.depth)[:, None, None]
    summed = np.cumsum(alpha ** (s + late) * pulled_back(loop), axis=0)
    predicted = alpha ** (s + 1) * np.eye(network.size) + (1 - alpha) * summed
    yield equal("an entry of the product", _products(loop, "greedy"), predicted)


def _optimal_product(network: Network, shares: str = "riccati") -> Comparisons:
    loop = ControlledNetwork(network, "riccati")
    predicted = _blend(np.cumprod(alphas(network, shares)), loop.projections[0])
    yield equal("an entry of the product", _products(loop, "riccati"), predicted)


def _factorisation(controller: str) -> Check[Network]:
    test = partial(_factorised, controller=controller)
    return Check(
        "The deviation at t is θₜ₋₁⋯θ₀ Gₜ₋₁ᵗ⁻¹⋯G₀⁰ z, for any invertible layers and any subspaces",
        INVERTIBLE_UNRELATED,
        test,
        wrong={"the factors G in reverse order": partial(test, backwards=True)},
    )


class GreedyGain:
    source = "Lemma 3.7.1"

    def checks(self) -> Checks:
        test = partial(_gain, controller="greedy")
        wrong = {"α and 1 − α exchanged": partial(test, swapped=True)}
        yield Check("I − K = αI + (1 − α)P", INVERTIBLE, test, wrong)


class GreedyFactors:
    source = "Lemma 3.7.3"

    def checks(self) -> Checks:
        yield _factorisation("greedy")


class GreedyProduct:
    source = "Lemma 3.7.4"

    def checks(self) -> Checks:
        says = "Gₜ₋₁ᵗ⁻¹⋯G₀⁰ = αᵗI + (1 − α)ΣαˢPₛˢ"
        wrong = {"s + 1 for s in the exponent": partial(_greedy_product, late=1)}
        yield Check(says, INVERTIBLE, _greedy_product, wrong)
        yield Misprint(
            f"{says}, whatever the subspaces", ORTHOGONAL_UNRELATED, _greedy_product, INVARIANCE
        )


class RiccatiGain:
    source = "Lemma 4.5.2"

    def checks(self) -> Checks:
        says, test = "I − Kₜ = αₜI + (1 − αₜ)Pₜ", partial(_gain, controller="riccati")
        yield Check(says, ORTHOGONAL, test, {"λₜ for λₜ₊₁ in αₜ": partial(test, early=1)})
        yield Misprint(
            f"{says}, where Kₜ = −(1 − αₜ)Qₜ",
            ORTHOGONAL,
            _negated_gain,
            "Define Kₜ without the minus sign, since the control is −Kₜx.",
        )


class RiccatiFactors:
    source = "Lemma 4.5.4"

    def checks(self) -> Checks:
        yield _factorisation("riccati")


class RiccatiProduct:
    source = "Lemma 4.5.5"

    def checks(self) -> Checks:
        says = "With orthogonal layers, Gₜ₋₁ᵗ⁻¹⋯G₀⁰ = aI + (1 − a)P₀, where a = α₀⋯αₜ₋₁"
        wrong = {"the greedy α for αₛ": partial(_optimal_product, shares="greedy")}
        yield Check(says, ORTHOGONAL, _optimal_product, wrong)
        yield Misprint(
            f"{says}, whatever the subspaces", ORTHOGONAL_UNRELATED, _optimal_product, INVARIANCE
        )
