"""Minimisers of torch functions: SciPy's L-BFGS, and a random search."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize
from torch import Tensor

_JUMPS = 63
"""Tried in each generation, beside the best vector so far."""


def minimise(
    objective: Callable[[Tensor], Tensor],
    start: Tensor,
    iterations: int,
) -> Tensor:
    """The best point found within `iterations`, shaped like `start`."""

    def as_tensor(flat: NDArray[np.float64]) -> Tensor:
        return torch.tensor(flat, dtype=start.dtype).view_as(start)

    def value_and_slope(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        point = as_tensor(flat).requires_grad_()
        with torch.enable_grad():
            value = objective(point)
        (slope,) = torch.autograd.grad(value, point)
        return value.item(), slope.double().flatten().numpy()

    found = optimize.minimize(
        value_and_slope,
        start.detach().double().flatten().numpy(),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": iterations, "ftol": 1e-7},
    )
    return as_tensor(found.x)


@torch.no_grad()
def random_search(costs: Callable[[Tensor], Tensor], start: Tensor, generations: int) -> Tensor:
    """The best vector found by jumps of lengths from 0.003 to 3. `costs` scores a batch of them."""
    best, lengths = start, torch.cat([torch.zeros(1), torch.logspace(-2.5, 0.5, _JUMPS)])[:, None]
    for _ in range(generations):
        candidates = best + lengths * torch.randn(len(lengths), len(best))
        best = candidates[costs(candidates).argmin()]
    return best
