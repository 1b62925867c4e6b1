"""Curved manifolds and smooth networks whose Hessians have known bounds."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from hypothesis import strategies as st
from scipy.linalg import null_space
from scipy.optimize import least_squares
from torch import Tensor, nn

from selfhealing.plugins.controllers.gains import Greedy
from selfhealing.theory.control.draws import SAMPLERS, Array, Sampler, norm, off
from selfhealing.theory.control.networks import Network
from selfhealing.theory.control.shipped import apply, subspace

CURVATURES = st.sampled_from([1.0, 0.0, 0.1]) | st.floats(0.05, 4)
FREQUENCIES = st.sampled_from([0.0, 1.0, 3.0])


@dataclass(frozen=True)
class Bend:
    """y ↦ bound·(1 − cos ωWy)/ω², a parabola at ω = 0.

    It vanishes at 0 with its derivative. As ‖W‖ ≤ 1, its Hessian's norm is at most `bound`.
    """

    bound: float
    weights: Array
    frequency: float

    def __call__(self, y: Array) -> Array:
        inner = self.weights @ y
        return np.asarray(
            self.bound / 2 * (inner * np.sinc(self.frequency * inner / 2 / np.pi)) ** 2
        )

    def jacobian(self, y: Array) -> Array:
        inner = self.weights @ y
        slopes = self.bound * inner * np.sinc(self.frequency * inner / np.pi)
        return np.asarray(slopes[:, None] * self.weights)


@dataclass(frozen=True)
class Manifold:
    """The zeros of f(x) = Nᵀy − bend(Vᵀy), y = x − point. At `point`, f′ = Nᵀ is orthonormal."""

    point: Array
    tangent: Array
    normal: Array
    bend: Bend

    @classmethod
    def through(
        cls, point: Array, tangent: Array, sampler: Sampler, sigma: float, omega: float
    ) -> "Manifold":
        normal = null_space(np.eye(len(point)) - off(tangent))
        weights = sampler.contraction(normal.shape[1], tangent.shape[1])
        return cls(point, tangent, normal, Bend(sigma, weights, omega))

    def minimiser(self, state: Array, c: float) -> Array:
        """x + u for the u that minimises ½‖f(x + u)‖² + (c/2)‖u‖²; at c = 0, the nearest point.

        The best normal coordinates follow from the tangent ones, which leaves those to search.
        """
        along, across = (state - self.point) @ self.tangent, (state - self.point) @ self.normal
        best = self._foot(along, across, (1 + c) ** -0.5) if along.size and across.size else along
        height = (self.bend(best) + c * across) / (1 + c)
        return np.asarray(self.point + self.tangent @ best + self.normal @ height)

    def greedy(self, state: Array, c: float) -> Array:
        """x + u from the shipped controller, with the nearest point as its projection."""
        return _steered(_Nearest(self), state, c)

    def flat(self, state: Array, c: float, centred: bool = True) -> Array:
        """x + u from the shipped controller, on the tangent space at `point` or moved to zero."""
        return _steered(subspace(self.point * centred, self.tangent), state, c)

    def _foot(self, along: Array, across: Array, weight: float) -> Array:
        """The t that minimises ‖t − along‖² + weight²‖bend(t) − across‖²."""

        def residuals(step: Array, start: Array) -> Array:
            return np.concatenate(
                [start + step - along, weight * (self.bend(start + step) - across)]
            )

        def jacobian(step: Array, start: Array) -> Array:
            return np.vstack([np.eye(len(step)), weight * self.bend.jacobian(start + step)])

        zero, fine = 0 * along, 1e-15
        start = min(along, zero, key=lambda each: norm(residuals(zero, each)))
        found = least_squares(
            residuals, zero, jacobian, method="lm", ftol=fine, xtol=fine, gtol=fine, args=(start,)
        )
        # The solver stops when the cost does, at half the digits. One more step finds the rest.
        last = np.linalg.lstsq(jacobian(found.x, start), -found.fun, rcond=None)[0]
        return np.asarray(start + found.x + last)


class _Nearest(nn.Module):
    def __init__(self, manifold: Manifold) -> None:
        super().__init__()
        self.manifold = manifold

    def forward(self, state: Tensor) -> Tensor:
        nearest = self.manifold.minimiser(state.flatten().numpy(), 0)
        return torch.tensor(nearest).reshape(state.shape)


def _steered(projection: nn.Module, state: Array, c: float) -> Array:
    return apply(partial(Greedy(c=c).restore([projection], {}).steer, 0), state)


@dataclass(frozen=True)
class Curved:
    """A network that `linear` is the linearisation of, with a manifold before each layer.

    Layer t maps the manifold's point + y to the next point + θₜy + bendₜ(y). ‖linear.z‖ is ε.
    """

    linear: Network
    manifolds: list[Manifold]
    bends: list[Bend]
    shipped: bool
    """Whether the shipped greedy controller acts, or the minimiser of Equation 3.19."""
    scale: float = 1.0
    """A factor on each f. Only 1 makes f′ orthonormal."""

    def sized(self, epsilon: float) -> "Curved":
        z = self.linear.z
        return replace(self, linear=replace(self.linear, z=z * epsilon / norm(z)))

    def deviations(self, linearised: bool = False) -> Array:
        """The state less the clean state, for t = 0 to T."""
        found, c = [self.linear.z], self.linear.c / self.scale**2
        for manifold, layer, bend in zip(
            self.manifolds, self.linear.layers, self.bends, strict=True
        ):
            curved = manifold.greedy if self.shipped else manifold.minimiser
            control = manifold.flat if linearised else curved
            moved = control(manifold.point + found[-1], c) - manifold.point
            found.append(layer @ moved + (0 if linearised else bend(moved)))
        return np.array(found)

    def remainders(self) -> Array:
        """What the linearised closed loop misses, for t = 0 to T."""
        return self.deviations() - self.deviations(linearised=True)


@st.composite
def curved(draw: st.DrawFn, networks: st.SearchStrategy[Network]) -> Curved:
    """Bends the layers and subspaces of a linear network. ε is 1."""
    network, sampler = draw(networks), draw(SAMPLERS)
    sigma, beta, omega = draw(CURVATURES), draw(CURVATURES), draw(FREQUENCIES)
    size, across = network.size, off(network.bases[0]) @ network.z
    z = draw(st.sampled_from([network.z, across]))
    manifolds = [
        Manifold.through(sampler.array(size), basis, sampler, sigma, omega)
        for basis in network.bases
    ]
    bends = [Bend(beta, sampler.contraction(size, size), omega) for _ in network.layers]
    network = replace(network, clean=manifolds[0].point, z=z if norm(z) > 1e-6 else np.eye(size)[0])
    return Curved(network, manifolds, bends, draw(st.booleans())).sized(1)
