"""Reference answers for the control problem, which share no code with the controllers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import pinv

from selfhealing.theory.control.draws import Array, off
from selfhealing.theory.control.networks import Network


def minimiser(residuals: Callable[[Array], Array], count: int) -> Array:
    """The shortest vector that minimises ‖residuals‖², for an affine function of rows."""
    values = residuals(np.vstack([np.zeros(count), np.eye(count)]))
    return np.asarray(-values[0] @ pinv(values[1:] - values[0], atol=1e-10))


@dataclass(frozen=True)
class ControlProblem:
    """Minimise Σₜ (½Σⱼ‖Qₜʲ(xₜ + uₜ)‖² + (c/2)‖uₜ‖²), where xₜ₊₁ = θₜ(xₜ + uₜ)."""

    layers: Array
    bases: Array
    """For each layer, one basis, or the P, I and D bases."""
    c: float
    start: Array

    @classmethod
    def of(cls, network: Network) -> "ControlProblem":
        return cls(network.layers, network.bases[:, None], network.c, network.clean + network.z)

    def cost(self, controls: Array, history: bool = False) -> float:
        """With `history`, the I and D terms see the past states, as in Equation 4.3."""
        return float(np.sum(self._residuals(controls.reshape(1, -1), history) ** 2)) / 2

    def brute_force(self, history: bool = False) -> Array:
        """The best controls, from one least-squares problem in all of them at once."""
        shape = self.layers.shape[:2]
        best = minimiser(lambda rows: self._residuals(rows, history), shape[0] * shape[1])
        return best.reshape(shape)

    def riccati(self, factor: float = 2) -> tuple[Array, Array]:
        """P₀ to P_T by Equation 4.5, and the gains of Equation 4.6, whose `factor` is 2."""
        identity = np.eye(len(self.start))
        values, gains = [0 * identity], []
        for layer, bases in zip(self.layers[::-1], self.bases[::-1], strict=True):
            penalty, ahead = off(bases).sum(0), layer.T @ values[-1] @ layer
            both = penalty + factor * ahead
            gains.append(pinv(both + self.c * identity, atol=1e-10) @ both)
            values.append(penalty / 2 + ahead - both.T @ gains[-1] / 2)
        return np.array(values[::-1]), np.array(gains[::-1])

    def feedback(self, gains: Array) -> tuple[Array, Array]:
        """The controls u = −Kx, and the last state."""
        state, controls = self.start, []
        for layer, gain in zip(self.layers, gains, strict=True):
            controls.append(-gain @ state)
            state = layer @ (state + controls[-1])
        return np.array(controls), state

    def _residuals(self, rows: Array, history: bool) -> Array:
        controls = rows.reshape(len(rows), *self.layers.shape[:2]).swapaxes(0, 1)
        state = np.tile(self.start, (len(rows), 1))
        past = previous = 0 * state
        parts = [np.sqrt(self.c) * rows]
        for layer, bases, control in zip(self.layers, self.bases, controls, strict=True):
            moved = state + control
            seen = [moved, moved + past, moved - previous] if history else [moved] * len(bases)
            parts += [each @ penalty for each, penalty in zip(seen, off(bases), strict=True)]
            past, previous, state = past + state, state, moved @ layer.T
        return np.hstack(parts)
