"""Trust region policy optimisation (Schulman et al., 2015)."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from selfhealing.api.options import Number
from selfhealing.plugins.policies.reinforcement import PolicyBatch, Reinforcement, Update

_BACKTRACKS = 10
"""Halvings of a step before it is given up, as in the authors' code."""


class TRPO(Reinforcement):
    """A natural gradient step by conjugate gradients, halved until it gains within the KL limit."""

    max_kl: Number = Field(default=1e-4, gt=0)
    """The first round's limit on mean KL divergence. Steps then shorten linearly."""
    damping: Number = Field(default=1e-3, gt=0)
    """Added to the diagonal of the Fisher matrix."""
    iterations: PositiveInt = 10
    """The most conjugate gradient iterations."""

    def learner(self, parameters: Tensor) -> Update:
        return partial(self._update, parameters)

    def _update(self, parameters: Tensor, batch: PolicyBatch, left: float) -> None:
        limit = self.max_kl * left**2
        now = batch.policy(parameters)
        (slope,) = torch.autograd.grad(batch.improvement(now), parameters, retain_graph=True)
        (drift,) = torch.autograd.grad(batch.distance(now), parameters, create_graph=True)

        def fisher(flat: NDArray[np.float32]) -> NDArray[np.float32]:
            vector = torch.tensor(flat, dtype=slope.dtype).view_as(slope)
            (product,) = torch.autograd.grad(drift, parameters, vector, retain_graph=True)
            return (product + self.damping * vector).flatten().numpy()

        matrix = LinearOperator((slope.numel(), slope.numel()), fisher, dtype=np.float32)
        solved, _ = cg(matrix, slope.flatten().numpy(), rtol=1e-2, maxiter=self.iterations)
        direction = torch.tensor(solved, dtype=slope.dtype).view_as(slope)
        curvature = (direction * slope).sum()
        if not curvature > 0:
            return
        with torch.no_grad():
            step = direction * (2 * limit / curvature).sqrt()
            for _ in range(_BACKTRACKS):
                new = batch.policy(parameters + step)
                if batch.distance(new) <= limit and batch.improvement(new) > batch.improvement(now):
                    parameters += step
                    return
                step /= 2
