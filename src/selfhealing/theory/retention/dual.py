"""Equations 5.11 and 5.13: the shipped χ² worst-case loss against a solver of the primal."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from scipy.optimize import brentq, minimize

from selfhealing.api.claim import Check, Checks, Comparisons, Misprint, equal
from selfhealing.plugins.policies.worst_case import worst_case
from selfhealing.theory.control.draws import Array


@dataclass(frozen=True)
class Group:
    losses: Array
    chances: Array
    density: float

    @property
    def radius(self) -> float:
        return (1 / self.density - 1) ** 2

    def dual(self, multiple: float = 1.0) -> float:
        given = (torch.tensor(np.asarray(each)) for each in vars(self).values())
        losses, chances, density = given
        return float(worst_case(losses, chances, density, multiple))


@st.composite
def groups(draw: st.DrawFn, most: int = 6) -> Group:
    size = draw(st.integers(2, most))
    losses = draw(st.lists(st.integers(0, 12), min_size=size, max_size=size))
    counts = np.array(draw(st.lists(st.integers(1, 9), min_size=size, max_size=size)))
    return Group(np.array(losses) / 4, counts / counts.sum(), 1 - draw(st.integers(0, 19)) / 20)


def primal(group: Group) -> float:
    """By SLSQP, with Q = P + √(2rP)·u so that the ball is ‖u‖ ≤ 1 for every radius."""
    root = np.sqrt(group.chances)
    reach, gain = np.sqrt(2 * group.radius), root * group.losses

    def cost(u: Array) -> float:
        return -float(gain @ u)

    problem: dict[str, Any] = {
        "jac": lambda u: -gain,
        "bounds": [(max(-1, -each / (reach + 1e-300)), 1) for each in root],
        "constraints": [
            {"type": "eq", "fun": lambda u: root @ u, "jac": lambda u: root},
            {"type": "ineq", "fun": lambda u: 1 - u @ u, "jac": lambda u: -2 * u},
        ],
        "options": {"ftol": 1e-12, "maxiter": 200},
    }
    found = minimize(cost, np.zeros(len(root)), method="SLSQP", **problem)
    return float(group.chances @ group.losses - reach * found.fun)


def _agree(group: Group, multiple: float = 1.0) -> Comparisons:
    yield equal("the worst-case loss", group.dual(multiple), primal(group), 1e-5)


def _literal(group: Group) -> Comparisons:
    """With two losses, the worst case moves mass to the larger one until the ball's edge."""
    order = group.losses.argsort()
    (low, high), chance = group.losses[order], group.chances[order][1]
    edge = brentq(lambda q: (q - chance) ** 2 - group.radius * q * (1 - q), chance, 1)
    yield equal("the worst-case loss", group.dual(), low + edge * (high - low), 1e-5)


class ChiSquareDual:
    """A group's risk κ is its largest mean loss Φ within a χ² distance r of the observed P.

    The dual is inf over η of C·√E[(Φ − η)₊²] + η. SLSQP solves the primal directly, and the two
    agree to 1e-5. For equally likely losses 0 and 1 and r = 0.25, the printed ball gives 0.724 and
    the dual 0.854.
    """

    source = "Equations 5.11 and 5.13"

    def checks(self) -> Checks:
        yield Check(
            "The dual with C = √(2r + 1) is the largest mean loss over ½E_P[(dQ/dP − 1)²] ≤ r",
            groups(),
            _agree,
            wrong={"C = √(r + 1)": partial(_agree, multiple=0.5)},
        )
        yield Misprint(
            "The dual is the largest mean loss over E_Q[(dP/dQ − 1)²] ≤ r",
            groups(most=2),
            _literal,
            correction="Swap P and Q in the divergence, and halve it",
        )
