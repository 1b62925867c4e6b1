"""How much better than expected each prediction turned out. The reward is −loss at every step."""

import torch
from torch import Tensor

from selfhealing.api.retention import density_loss, floored, membership
from selfhealing.plugins.policies.episodes import Episodes


def discounted(rewards: Tensor, discount: float) -> Tensor:
    """Σ over s ≥ t of discount^(s − t)·rewards[s], for each t along the first axis."""
    totals = rewards.clone()
    for step in reversed(range(len(rewards) - 1)):
        totals[step] += discount * totals[step + 1]
    return totals


def shared_advantages(played: Episodes, sizes: Tensor, discount: float, trace: float) -> Tensor:
    """Generalised advantage estimates (horizon, episodes, 1) of the one reward that all share.

    The critic is a least-squares fit of the return: a value for each step, plus a linear function
    of the densities. With `trace` 1 this is the Monte Carlo return less that baseline.
    """
    rewards = -density_loss(played.densities[1:], sizes).double()
    returns = discounted(rewards, discount)
    states = played.densities[:-1].double()
    states = states - states.mean(1, keepdim=True)
    typical = returns.mean(1, keepdim=True)
    slopes = torch.linalg.pinv(states.flatten(0, 1)) @ (returns - typical).flatten()
    values = typical + states @ slopes
    following = torch.cat([values[1:], torch.zeros_like(values[:1])])
    surprises = rewards + discount * following - values
    return discounted(surprises, discount * trace).float()[..., None]


def own_advantages(played: Episodes, sizes: Tensor, discount: float) -> Tensor:
    """(horizon, episodes, users): each user's own part of the return, less their group's mean.

    To first order, a user who takes part adds 1/(N·λ) to the log-density of their group.
    """
    groups = played.users.groups
    worth = 1 / (sizes * floored(played.densities[1:], sizes))
    member = membership(groups, len(sizes))
    returns = discounted(played.present[1:] * (worth @ member), discount)
    served = played.present[:-1].float()
    typical = (returns * served) @ member.T / (served @ member.T).clamp(min=1)
    return returns - typical @ member
