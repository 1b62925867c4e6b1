"""Linear networks with a subspace at each layer, built to meet a theorem's assumptions."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from hypothesis import strategies as st

from selfhealing.theory.control.draws import (
    PRICES,
    SAMPLERS,
    SHAPES,
    Array,
    Sampler,
    off,
    orthonormal,
)

INVARIANCE = "Assume that each layer maps its subspace onto the next."


@dataclass(frozen=True)
class Network:
    """xₜ₊₁ = θₜ(xₜ + uₜ) from x₀ = clean + z. Subspace t holds the clean state t."""

    layers: Array
    """θ₀ to θ_{T−1}."""
    bases: Array
    """An orthonormal basis for each subspace, as columns."""
    c: float
    clean: Array
    z: Array

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def size(self) -> int:
        return len(self.z)

    @property
    def alpha(self) -> float:
        return self.c / (1 + self.c)

    @property
    def products(self) -> Array:
        """θₜ₋₁⋯θ₀ for t = 0 to T."""
        start = np.eye(self.size)
        return np.array(list(accumulate(self.layers, lambda so, layer: layer @ so, initial=start)))

    @property
    def parts(self) -> tuple[float, float]:
        """‖z⊥‖² and ‖z∥‖²."""
        across = off(self.bases[0]) @ self.z
        return float(across @ across), float(np.sum((self.z - across) ** 2))

    def strayed(self, states: Array) -> Array:
        """Qₜxₜ, from a state for each layer."""
        return np.asarray(np.einsum("tij,tj->ti", off(self.bases), states))

    @property
    def invariant(self) -> bool:
        """Whether each layer maps its subspace onto the next."""
        strayed = off(self.bases[1:]) @ self.layers[:-1] @ self.bases[:-1]
        return bool(np.all(np.abs(strayed) < 1e-12))


def transported(sampler: Sampler, layers: Array, rank: int, c: float) -> Network:
    """A network whose layers carry one random subspace along."""
    size = layers.shape[1]
    first = sampler.basis(size, rank)
    bases = accumulate(layers[:-1], lambda basis, layer: orthonormal(layer @ basis), initial=first)
    return Network(
        layers, np.array(list(bases)), c, first @ sampler.array(rank), sampler.array(size)
    )


@st.composite
def networks(
    draw: st.DrawFn,
    orthogonal: bool,
    invariant: bool,
    shapes: st.SearchStrategy[tuple[int, int]] = SHAPES,
) -> Network:
    """Up to 5 layers on up to 5 dimensions, with subspaces of every rank."""
    (size, rank), depth = draw(shapes), draw(st.integers(1, 5))
    c, sampler = draw(PRICES), draw(SAMPLERS)
    if orthogonal:
        layers = np.array([sampler.orthogonal(size) for _ in range(depth)])
    else:
        stretch = draw(st.sampled_from([2.0, 1.2, 1.01]))
        layers = np.array([sampler.invertible(size, stretch) for _ in range(depth)])
        if depth > 1 and draw(st.booleans()):  # the product's norm then hides no error
            layers[1] = np.linalg.inv(layers[0])
    if invariant:
        return transported(sampler, layers, rank, c)
    bases = np.array([sampler.basis(size, rank) for _ in range(depth)])
    return Network(layers, bases, c, np.zeros(size), sampler.array(size))


ORTHOGONAL = networks(orthogonal=True, invariant=True)
INVERTIBLE = networks(orthogonal=False, invariant=True)
ORTHOGONAL_UNRELATED = networks(orthogonal=True, invariant=False, shapes=st.just((2, 1)))
"""Lines in the plane, each drawn on its own, which the printed statements allow."""
INVERTIBLE_UNRELATED = networks(orthogonal=False, invariant=False)


def illustration(seed: int, c: float, depth: int = 8) -> Network:
    """The orthogonal network that plots are drawn from: 3 of 16 dimensions."""
    sampler = Sampler(np.random.default_rng(seed))
    return transported(sampler, np.array([sampler.orthogonal(16) for _ in range(depth)]), 3, c)
