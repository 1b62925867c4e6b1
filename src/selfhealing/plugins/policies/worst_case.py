"""The worst-case mean loss over a χ² ball, by its dual (Equation 5.13)."""

import torch
from torch import Tensor

LEAST_DENSITY = 1e-6
"""Keeps the radius of an empty group finite."""


def worst_case(losses: Tensor, weights: Tensor, density: Tensor, radius: float = 1.0) -> Tensor:
    """κ = sup E_Q[loss] over ½ E_P[(dQ/dP − 1)²] ≤ r, where r = radius·(1/λ − 1)².

    P is `weights` along the last axis, and λ is `density`, shaped like the other axes. The dual is
    inf over η of C·√E[(loss − η)₊²] + η, with C² = 2r + 1. If the losses above the best η have
    mass w, mean m and deviation σ, it equals m + σ·√(C²w − 1). That form has finite gradients at
    λ = 1, where η → −∞; the derivative in λ there is the one from the left, −√2·σ.
    """
    # Not `clamp`, whose slope on its edge depends on torch's version.
    density = density.where(density <= 1, 1).clamp(min=LEAST_DENSITY)
    reach = (2 * radius) ** 0.5 * (1 / density - 1)[..., None]
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)
    with torch.no_grad():
        above = torch.ones_like(losses * weights)
        largest = losses >= losses.where(weights > 0, -torch.inf).amax(-1, keepdim=True)
        while True:
            # Solve as if all that is left were above η. That η is never too high, so losses below
            # it can be dropped for good, and a pass that drops none has found the solution.
            mean, deviation, slack = _tail(losses, weights, above, reach)
            kept = above * (largest | ((losses - mean) * slack >= -deviation))
            if torch.equal(kept, above):
                break
            above = kept
    mean, deviation, slack = _tail(losses, weights, above, reach)
    return (mean + deviation * slack).squeeze(-1)


def _tail(
    losses: Tensor, weights: Tensor, above: Tensor, reach: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """m, σ and √(C²w − 1) of the losses marked `above`, for `reach` = √(2r)."""
    inside = weights * above
    dropped = (weights - inside).sum(-1, keepdim=True)
    mass = inside.sum(-1, keepdim=True).clamp(min=1e-30)
    mean = (inside * losses).sum(-1, keepdim=True) / mass
    variance = (inside * (losses - mean).square()).sum(-1, keepdim=True) / mass
    slack = torch.where(dropped > 0, _root(reach.square() * mass - dropped), reach)
    return mean, _root(variance), slack


def _root(square: Tensor) -> Tensor:
    """A square root whose slope at 0 is 0 instead of infinite."""
    positive = square > 1e-24
    return torch.where(positive, square, 1).sqrt() * positive
