"""The best fixed classifier, searched for with knowledge that no policy has."""

import numpy as np
import torch
from torch import Tensor

from selfhealing.api.classifier import Classifier, of_label
from selfhealing.api.retention import Plan, density_loss, floored, membership, piecewise_linear
from selfhealing.harness.retention.population import Population
from selfhealing.harness.retention.simulator import RetentionSystem

NAME = "best fixed"
_STARTS, _DESCENT_STEPS, _NUDGES = 16, 300, 200
"""Enough to match a fine grid over all lines on the blobs, which a test checks."""
_EPISODES = 16
"""For each simulated accuracy, which leaves a density's noise near 0.003."""
_LEVELS, _LEVEL_EPISODES = 201, 2
"""The accuracies at which a curved response is simulated, and the episodes at each."""
_STRAIGHT = 0.03
"""A response is taken as a line if it stays this near to one: ten times that noise."""


def best_fixed(
    system: RetentionSystem, classifier: Classifier, pool: Population | None = None
) -> Plan:
    """The one model with the lowest terminal loss that a search over every user's data finds.

    It is for new draws of users like those of `pool`, or else for the system's own users.

    Under a fixed model, a group's terminal density is a function of its accuracy alone, which is
    simulated. The search descends an ever sharper smooth loss from many starts, then nudges the
    best result at random on the exact loss.
    """
    known = pool or system.population
    users = known.users
    shares = membership(users.groups, len(system.sizes)).T / known.sizes
    levels, response = _response(system)
    if pool and len(levels) == _LEVELS:
        response = _over_draws(levels, response, system.sizes)

    def densities(right: Tensor) -> Tensor:
        pairs = zip((right @ shares).unbind(-1), response.T, strict=True)
        return torch.stack([piecewise_linear(at, levels, ends) for at, ends in pairs], -1)

    def best(candidates: Tensor) -> Tensor:
        right = classifier.predict(candidates, users.features) == users.labels
        return candidates[density_loss(densities(right.float()), system.sizes).argmin()]

    # A threshold has no slope on either side, so the starts follow ever more of a straight line.
    straightness = torch.linspace(0, 1, _STARTS)[:, None]
    weights = torch.stack([classifier.initial() for _ in range(_STARTS)]).requires_grad_()
    optimiser = torch.optim.Adam([weights])
    for sharpness in np.geomspace(1, 60, _DESCENT_STEPS).tolist():
        optimiser.param_groups[0]["lr"] = 0.2 / sharpness**0.5
        optimiser.zero_grad()
        policy = classifier.sharpened(weights, users.features, sharpness)
        right = of_label(policy, users.labels).exp()
        line = torch.lerp(response[0], response[-1], right @ shares)
        density_loss(densities(right).lerp(line, straightness), system.sizes).sum().backward()
        optimiser.step()
    found = best(weights.detach())
    lengths = torch.cat([torch.zeros(1), torch.logspace(-3, -0.5, 2 * _STARTS)])[:, None]
    for _ in range(_NUDGES):
        found = best(found + lengths * found.std() * torch.randn(len(lengths), len(found)))
    return Plan(found.repeat(system.horizon, 1))


def _over_draws(levels: Tensor, response: Tensor, sizes: Tensor) -> Tensor:
    """Return the densities whose loss is the mean over draws, in which the accuracy varies."""
    variance = (levels * (1 - levels))[:, None, None] / sizes + 1e-9
    chances = (-(levels[:, None] - levels).square()[..., None] / variance / 2).softmax(1)
    return (chances * floored(response, sizes).log()).sum(1).exp()


def _response(system: RetentionSystem) -> tuple[Tensor, Tensor]:
    """Accuracies, and the terminal densities (accuracies, groups) at each.

    Where users act independently this is a line, which its two ends give with the least noise.
    """
    rank = torch.cat([(torch.arange(size) + 0.5) / size for size in system.sizes.tolist()])

    coarse = torch.linspace(0, 1, 5)
    fixed = [(rank < level).expand(system.horizon, -1) for level in coarse]
    found = torch.stack([system.trajectories(right, _EPISODES)[-1].mean(0) for right in fixed])
    if (found - torch.lerp(found[0], found[-1], coarse[:, None])).abs().max() < _STRAIGHT:
        return coarse[[0, -1]], found[[0, -1]]
    levels, parts = torch.linspace(0, 1, _LEVELS), []
    for part in levels.repeat_interleave(_LEVEL_EPISODES).split(_EPISODES):
        right = (rank < part[:, None]).expand(system.horizon, -1, -1)
        parts.append(system.trajectories(right, len(part))[-1])
    return levels, torch.cat(parts).unflatten(0, (_LEVELS, -1)).mean(1)
