"""Strategies for the numbers and matrices that cases are made of."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

Array = NDArray[np.floating[Any]]

PRICES = st.sampled_from([1.0, 0.0, 0.1, 10.0]) | st.floats(-3, 2).map(lambda power: 10**power)
"""The price of control, c: zero, or from 0.001 to 100."""

SHAPES = st.sampled_from(
    [(d, r) for d in range(2, 6) for r in range(1, d)] * 3
    + [(d, r) for d in range(1, 6) for r in (0, d)]
)
"""A dimension d up to 5 and a rank r. A quarter have r = 0 or r = d. It shrinks to (2, 1)."""

SEEDS = st.integers(0, 2**32)


@dataclass(frozen=True)
class Sampler:
    """Draws whole arrays from one seed, which is far quicker than a choice for each entry.

    A plain sampler gives small integers, so that a counter-example shrinks to a readable one.
    """

    random: np.random.Generator
    plain: bool = False

    def array(self, *shape: int) -> Array:
        if self.plain:
            return self.random.integers(-1, 2, shape).astype(float)
        return self.random.standard_normal(shape)

    def orthogonal(self, size: int) -> Array:
        """A permutation, or a rotation or reflection from the Haar measure."""
        if self.plain:
            return self.random.permutation(np.eye(size))
        return orthonormal(self.array(size, size))

    def basis(self, size: int, rank: int) -> Array:
        return self.orthogonal(size)[:, :rank]

    def invertible(self, size: int, stretch: float = 2.0) -> Array:
        """A shear, or a matrix with singular values from 1/`stretch` to `stretch`."""
        if not self.plain:
            values = stretch ** self.random.uniform(-1, 1, size)
            return self.orthogonal(size) * values @ self.orthogonal(size)
        shear = np.eye(size)
        shear[tuple(self.random.integers(size, size=2))] += 1
        return shear

    def contraction(self, rows: int, columns: int) -> Array:
        """A matrix of norm at most 1."""
        matrix = self.array(rows, columns)
        return matrix / max(1.0, norm(matrix))


SAMPLERS = st.builds(
    lambda full, seed: Sampler(np.random.default_rng(seed), not full), st.integers(0, 4), SEEDS
)


def orthonormal(columns: Array) -> Array:
    """Gram–Schmidt on independent columns."""
    basis, triangle = np.linalg.qr(columns)
    return np.asarray(basis * np.sign(np.diag(triangle)))


def norm(values: Array) -> float:
    """The Euclidean norm of a vector, or the spectral norm of a matrix."""
    return float(np.linalg.norm(values, 2)) if values.size else 0.0


def off(bases: Array) -> Array:
    """Q = I − VVᵀ, for a basis or a stack of them."""
    return np.asarray(np.eye(bases.shape[-2]) - bases @ bases.swapaxes(-1, -2))
