"""Summaries between the mean and the maximum. Each reduces the first axis of its losses."""

import torch
from torch import Tensor


def log_sum_exp(losses: Tensor, tau: float) -> Tensor:
    """(1/τ)·log E[exp(τℓ)]: the mean at τ = 0, and the maximum as τ → ∞."""
    if tau == 0:
        return losses.mean(0)
    top = losses.detach().amax(0)  # expm1 and log1p keep a small τ exact without float64
    return top + (tau * (losses - top)).expm1().mean(0).log1p() / tau


def lp_norm(losses: Tensor, p: float) -> Tensor:
    """E[|ℓ|^p]^(1/p): the mean at p = 1, and the maximum as p → ∞."""
    top = losses.detach().abs().amax(0).clamp(min=1e-30)  # so that no power overflows
    norm: Tensor = torch.linalg.vector_norm(losses / top, p, dim=0)
    return norm * (top / float(len(losses) ** (1 / p)))


def cvar(losses: Tensor, rho: float) -> Tensor:
    """The mean of the highest share ρ: min over α of α + E[(ℓ − α)₊]/ρ, found by sorting."""
    tail = max(1.0, rho * len(losses))
    weights = (tail - torch.arange(len(losses)).to(losses)).clamp(0, 1) / tail
    return losses.sort(0, descending=True).values.movedim(0, -1) @ weights
