"""Invariance as a constraint, with transformations sampled by their loss (Hounie et al., 2023)."""

from collections.abc import Callable
from functools import partial

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from selfhealing.api.options import Number
from selfhealing.api.requirements import Batch, Requirement, Task
from selfhealing.api.threat import per_sample
from selfhealing.plugins.constraints.capped import Capped
from selfhealing.plugins.constraints.transformations import Transformed


@torch.no_grad()
def metropolis_hastings(
    propose: Callable[[], Tensor], density: Callable[[Tensor], Tensor], steps: int
) -> Tensor:
    """A chain for each sample, whose limit is the proposals' distribution times `density`."""
    state = propose()
    if not steps:
        return state
    height = density(state)
    for _ in range(steps):
        proposal = propose()
        rival = density(proposal)
        accepted = torch.rand_like(height) * height <= rival
        state = torch.where(per_sample(accepted, state), proposal, state)
        height = torch.where(accepted, rival, height)
    return state


class Invariance(Capped):
    """For each family, E[ℓ(f(gx), y)] ≤ level, with g drawn in proportion to that loss.

    A family that the data is already invariant to costs little, and gets a small multiplier.
    """

    level: Number = Field(ge=0)
    """The most that the mean loss on transformed images may be."""
    transformations: tuple[Transformed, ...] = Field(min_length=1)
    """Families by name, such as `rotation`, or tables with `by` and `most`."""
    steps: NonNegativeInt = 2
    """Metropolis-Hastings steps for each sample. With 0, transformations are uniform."""

    def requirement(self, task: Task) -> Requirement:
        task.needs_labels("invariance")

        def losses(batch: Batch) -> Tensor:
            loss = batch.loss_at
            proposals = [partial(t.apply, batch.inputs, task.bounds) for t in self.transformations]
            with batch.deployed():
                drawn = [metropolis_hastings(each, loss, self.steps) for each in proposals]
            return torch.stack([loss(images) for images in drawn], 1)

        names = tuple(f"loss under {each.by}" for each in self.transformations)
        return self.capped(Requirement(names, self.level, losses))
