"""Summaries between the mean and the maximum. Each reduces the first axis of its losses."""

import torch
from torch import Tensor


def log_sum_exp(losses: Tensor, tau: float) -> Tensor:
    """Return (1/τ)·log E[exp(τℓ)]: the mean at τ = 0, and the maximum as τ → ∞."""
    if tau == 0:
        return losses.mean(0)
    highest = losses.detach().amax(0)  # expm1 and log1p keep a small τ exact without float64
    return highest + (tau * (losses - highest)).expm1().mean(0).log1p() / tau


def lp_norm(losses: Tensor, p: float) -> Tensor:
    """Return E[|ℓ|^p]^(1/p): the mean at p = 1, and the maximum as p → ∞."""
    highest = losses.detach().abs().amax(0).clamp(min=1e-30)  # so that no power overflows
    norm: Tensor = torch.linalg.vector_norm(losses / highest, p, dim=0)
    return norm * (highest / float(len(losses) ** (1 / p)))


def cvar(losses: Tensor, rho: float) -> Tensor:
    """Return the mean of the highest share ρ: min over α of α + E[(ℓ − α)₊]/ρ, found by sorting."""
    tail_size = max(1.0, rho * len(losses))
    weights = (tail_size - torch.arange(len(losses)).to(losses)).clamp(0, 1) / tail_size
    return losses.sort(0, descending=True).values.movedim(0, -1) @ weights
