"""The surrogate system of Equation 5.10, λ' = g(κ)·(1 − λ) + h(κ)·λ, and its fit to counts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special, stats
from sklearn.isotonic import isotonic_regression
from torch import Tensor

from selfhealing.api.retention import piecewise_linear

_RISK_DECIMALS = 3
"""Risks are pooled to this many decimals, which is one user of a group of 1,000."""
_SIGNIFICANCE = 1e-4
"""A rate depends on κ only on strong evidence, since the planner exploits any chance slope."""


@dataclass(frozen=True)
class Rate:
    """A chance that never rises with the risk κ: linear between knots, and level beyond them."""

    risks: Tensor
    chances: Tensor

    def __call__(self, risk: Tensor) -> Tensor:
        return piecewise_linear(risk, self.risks, self.chances)

    @classmethod
    def fit(cls, risks: Tensor, successes: Tensor, trials: Tensor, otherwise: float) -> "Rate":
        """Centred isotonic regression, or a constant if a likelihood ratio test can't reject one.

        It assumes no shape, so it can learn a threshold. With no trials the rate is `otherwise`.
        """
        x, wins, n = (each[trials > 0].double().numpy() for each in (risks, successes, trials))
        mean = float(wins.sum() / n.sum()) if len(n) else otherwise
        constant = cls(torch.zeros(1), torch.tensor([mean]))
        if not len(n):
            return constant
        x, level = np.unique(x.round(_RISK_DECIMALS), return_inverse=True)
        wins, n = np.bincount(level, wins), np.bincount(level, n)
        falling = isotonic_regression(wins / n, sample_weight=n, increasing=False)
        negated, block = np.unique(-falling, return_inverse=True)
        chances, sizes = (-negated).clip(0, 1), np.bincount(block, n)
        evidence = special.rel_entr(chances, mean) + special.rel_entr(1 - chances, 1 - mean)
        if len(sizes) == 1 or stats.chi2.sf(2 * sizes @ evidence, len(sizes) - 1) > _SIGNIFICANCE:
            return constant
        centres = np.bincount(block, n * x) / sizes
        return cls(torch.tensor(centres).float(), torch.tensor(chances).float())


@dataclass(frozen=True)
class DensityModel:
    """How the share of some users who take part moves, at their group's risk κ."""

    joining: Callable[[Tensor], Tensor]
    """g: the share of absent users who join."""
    staying: Callable[[Tensor], Tensor]
    """h: the share of present users who stay."""

    def coefficients(self, risks: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """a and b, both (..., steps, groups), such that λ after t + 1 steps is a[t]·λ + b[t]."""
        joining = self.joining(risks).unsqueeze(-2)
        factor = self.staying(risks).unsqueeze(-2) - joining
        powers = factor ** torch.arange(steps)[:, None]
        return factor * powers, joining * powers.cumsum(-2)

    def __call__(self, densities: Tensor, risks: Tensor) -> Tensor:
        """The densities one step later."""
        kept, gained = self.coefficients(risks, 1)
        return kept[..., 0, :] * densities + gained[..., 0, :]
