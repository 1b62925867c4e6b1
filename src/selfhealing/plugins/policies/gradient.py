"""First-order policy gradients: REINFORCE (Williams, 1992) and PPO (Schulman et al., 2017)."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from selfhealing.api.options import Number
from selfhealing.api.retention import Probability
from selfhealing.plugins.policies.reinforcement import PolicyBatch, Reinforcement, Update


class Reinforce(Reinforcement):
    """One Adam step for each round, along Σ advantage·∇ log π.

    The policies `pg`, `trpo` and `ppo` learn from the reward −loss with a linear critic. They start
    from ERM on the first users or on one group of them, whichever does best in an episode, and keep
    the data of the current round.
    """

    trace: Probability = 1.0
    """The λ of generalised advantage estimation. 1 gives Monte Carlo returns."""
    learning_rate: Number = Field(default=0.01, gt=0)
    """Adam's first rate, which falls linearly to 0."""

    def learner(self, parameters: Tensor) -> Update:
        return _ascent(parameters, self.learning_rate, epochs=1, clip=None)


class PPO(Reinforcement):
    """Several Adam steps for each round, with each prediction's probability ratio clipped."""

    learning_rate: Number = Field(default=0.001, gt=0)
    """Adam's first rate, which falls linearly to 0."""
    epochs: PositiveInt = 5
    """Steps on each round's episodes."""
    clip: Number = Field(default=0.2, gt=0, lt=1)
    """ε."""

    def learner(self, parameters: Tensor) -> Update:
        return _ascent(parameters, self.learning_rate, self.epochs, self.clip)


def _ascent(parameters: Tensor, rate: float, epochs: int, clip: float | None) -> Update:
    optimiser = torch.optim.Adam([parameters], rate, maximize=True)

    def update(batch: PolicyBatch, left: float) -> None:
        optimiser.param_groups[0]["lr"] = rate * left
        for _ in range(epochs):
            optimiser.zero_grad()
            batch.improvement(batch.policy(parameters), clip).backward()
            optimiser.step()

    return update
