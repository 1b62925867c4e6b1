"""The optimiser of the corrections that have weights."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_LEAST_RANK = 16
"""A convolution with fewer channels on either side is left to Adam."""


class Muon(torch.optim.Adam):
    """Adam, except that a convolution moves along its orthogonalised momentum.

    That is Muon (Jordan et al., 2024), which learns more in few steps. PyTorch's own takes only
    matrices, and computes in bfloat16, which is very slow on a processor that lacks it.
    """

    def __init__(self, weights: Iterable[nn.Parameter], rate: float) -> None:
        super().__init__(list(weights), rate, betas=(_MOMENTUM, 0.95), fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None or weight.ndim != 4 or min(weight.shape[:2]) < _LEAST_RANK:
                continue
            state = self.state[weight]
            momentum = state.setdefault("momentum", torch.zeros_like(weight))
            state.setdefault("step", torch.zeros(()))  # which Adam expects when it is loaded
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            direction = _orthogonalised(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
            # This factor gives the step the size of a usual step of Adam's.
            rate = group["lr"] * 0.2 * max(direction.shape) ** 0.5
            weight.sub_(direction.view(weight.shape), alpha=rate)
            weight.grad = None
        return super().step(closure)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Bring the singular values near 1, by five steps of Jordan's Newton-Schulz iteration."""
    matrix = matrix / (matrix.norm() + 1e-12)
    gram, result = matrix @ matrix.T, torch.eye(len(matrix)).to(matrix)
    identity = result
    for _ in range(5):  # on the small Gram matrix, so that the wide one is multiplied only once
        factor = 3.4445 * identity + torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        gram, result = factor @ gram @ factor, factor @ result
    return result @ matrix
