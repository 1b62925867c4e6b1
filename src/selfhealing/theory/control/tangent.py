"""Section 3.7.3: a manifold beside its tangent space."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from hypothesis import strategies as st
from scipy.linalg import null_space

from selfhealing.api.claim import Check, Checks, Comparisons, Misprint, at_most, equal
from selfhealing.theory.control.draws import PRICES, SAMPLERS, SHAPES, Array, norm, off
from selfhealing.theory.control.manifolds import CURVATURES, FREQUENCIES, Manifold


@dataclass(frozen=True)
class Displaced:
    """The state manifold.point + z."""

    manifold: Manifold
    c: float
    z: Array


@st.composite
def _displaced(draw: st.DrawFn) -> Displaced:
    """ε is at most 1, and at most 1/(2σ): beyond that, the bound exceeds both controls."""
    (size, rank), sampler = draw(SHAPES), draw(SAMPLERS)
    tangent, sigma = sampler.basis(size, rank), draw(CURVATURES)
    manifold = Manifold.through(sampler.array(size), tangent, sampler, sigma, draw(FREQUENCIES))
    epsilon = draw(st.sampled_from([1, 0.1, 0.01, 0]) | st.floats(0.001, 1)) / max(1, 2 * sigma)
    return Displaced(manifold, draw(PRICES), epsilon * sampler.orthogonal(size)[0])


def _kernel(case: Displaced, at_centre: bool = False) -> Comparisons:
    """Tangents are the velocities of curves on the manifold: here, of nearest points to lines."""
    manifold, step = case.manifold, 1e-4
    point = manifold.minimiser(manifold.point + case.z, 0)
    along = (point - manifold.point) @ manifold.tangent * (not at_centre)
    derivative = manifold.normal.T - manifold.bend.jacobian(along) @ manifold.tangent.T
    kernel = null_space(derivative.T @ derivative)
    velocities = [
        (manifold.minimiser(point + shift, 0) - manifold.minimiser(point - shift, 0)) / (2 * step)
        for shift in step * np.eye(len(point))
    ]
    yield equal("the kernel's dimension", kernel.shape[1], manifold.tangent.shape[1])
    yield equal(
        "an entry of the tangent projection", velocities, np.eye(len(point)) - off(kernel), 1e-5
    )


def _controls_agree(
    case: Displaced, centred: bool = True, power: int = 2, factor: float = 4
) -> Comparisons:
    manifold, sigma = case.manifold, case.manifold.bend.bound
    state = manifold.point + case.z
    flat = manifold.flat(state, case.c, centred)
    bound = factor * norm(case.z) ** power * sigma * (1 + 2 * sigma)
    yield at_most("the controls' distance", norm(manifold.minimiser(state, case.c) - flat), bound)
    yield at_most(
        "the greedy controls' distance", norm(manifold.greedy(state, case.c) - flat), bound
    )


class TangentSpace:
    source = "Proposition 3.7.1"

    def checks(self) -> Checks:
        yield Check(
            "The tangent space at a point of f⁻¹(0) is the kernel of f′ there",
            _displaced(),
            _kernel,
            wrong={"the kernel at another point": partial(_kernel, at_centre=True)},
        )


class TangentControl:
    source = "Proposition 3.7.2"

    def checks(self) -> Checks:
        says = (
            "The controls for a manifold and for its tangent space differ by 4ε²σ(1 + 2σ) at most"
        )
        wrong = {
            "ε³ for ε²": partial(_controls_agree, power=3),
            "0.05 for 4": partial(_controls_agree, factor=0.05),
        }
        yield Check(says, _displaced(), _controls_agree, wrong)
        yield Misprint(
            f"{says}, where the second is −K(x + z)",
            _displaced(),
            partial(_controls_agree, centred=False),
            "Centre the control on the clean state: u = −Kz.",
        )
