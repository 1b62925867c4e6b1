"""Minimising one cost per row, all rows at once, with no row affected by the others.

torch.optim.LBFGS would couple a batch's samples through its shared line search and history.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

_MEMORY = 8
"""Steps that L-BFGS remembers: all those of a solve at the default number of iterations."""
_FIRST_SCALE = 0.2
"""The first step, before any curvature is known. It is short, since later layers amplify it."""
_LEAST_RETREAT, _MOST_RETREAT = 0.02, 0.5
"""A refused step at least halves, and one wild cost can't shrink it to nothing."""


class RowDescent:
    """Holds each row's best point so far, so that its cost never rises."""

    def __init__(
        self, evaluate: Callable[[Tensor], tuple[Tensor, Tensor]], start: Tensor, tolerance: float
    ) -> None:
        self._evaluate, self.point = evaluate, start
        self.cost, self.gradient = evaluate(start)
        self.costs = [self.cost]
        self._converged_norm = tolerance * (2 * self.cost).sqrt()
        self.tried_cost, self.tried_gradient = self.cost, self.gradient
        """The cost and gradient at the latest proposal, accepted or not."""

    @property
    def converged(self) -> Tensor:
        return self.gradient.square().sum(1).sqrt() <= self._converged_norm

    def offer(self, proposal: Tensor) -> Tensor:
        """Move the unconverged rows whose cost falls, and return which they were."""
        self.tried_cost, self.tried_gradient = self._evaluate(proposal)
        better = (self.tried_cost < self.cost) & ~self.converged
        self.point = torch.where(better[:, None], proposal, self.point)
        self.gradient = torch.where(better[:, None], self.tried_gradient, self.gradient)
        self.cost = torch.where(better, self.tried_cost, self.cost)
        self.costs.append(self.cost)
        return better

    def retreat(self, refused: Tensor) -> Tensor:
        """Return the share of a refused step at which a parabola through its cost is lowest."""
        slope = _dot(self.gradient, refused - self.point)
        share = -slope / (2 * ((self.tried_cost - self.cost)[:, None] - slope))
        return share.nan_to_num(0.0).clamp(_LEAST_RETREAT, _MOST_RETREAT)


def quasi_newton(descent: RowDescent, iterations: int) -> None:
    """Run L-BFGS with one evaluation per iteration. A refused step still teaches the curvature."""
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_MEMORY)
    scale = torch.full_like(descent.cost, _FIRST_SCALE)[:, None]
    trust = torch.ones_like(scale)
    for _ in range(iterations):
        if descent.converged.all():
            break
        gradient = descent.gradient
        step = -trust * _inverse_hessian_times(gradient, history, scale)
        accepted = descent.offer(descent.point + step)[:, None]
        change = (descent.tried_gradient - gradient).nan_to_num(0.0, 0.0, 0.0)
        curvature = _dot(step, change)
        curved = curvature > 1e-30
        history.append((step, change, torch.where(curved, 1 / curvature, 0)))
        scale = torch.where(curved, curvature / _dot(change, change), scale)
        trust = torch.where(accepted, (2 * trust).clamp(max=1), trust / 2)


def _inverse_hessian_times(
    gradient: Tensor, history: deque[tuple[Tensor, Tensor, Tensor]], scale: Tensor
) -> Tensor:
    """Run the two-loop recursion of L-BFGS over (step, change of gradient, 1 / curvature)."""
    direction, weights = gradient, []
    for step, change, inverse_curvature in reversed(history):
        weights.append(inverse_curvature * _dot(step, direction))
        direction = direction.addcmul(weights[-1], change, value=-1)
    direction = scale * direction
    for step, change, inverse_curvature in history:
        direction.addcmul_(weights.pop() - inverse_curvature * _dot(change, direction), step)
    return direction


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)
