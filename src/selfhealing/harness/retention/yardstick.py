"""The best fixed classifier, searched for with knowledge that no policy has."""

import numpy as np
import torch
from torch import Tensor

from selfhealing.api.classifier import Classifier, of_label
from selfhealing.api.retention import Plan, density_loss
from selfhealing.harness.retention.simulator import RetentionSystem

NAME = "best fixed"
_STARTS, _DESCENT_STEPS, _NUDGES, _PROBES = 16, 300, 200, 16


def best_fixed(system: RetentionSystem, classifier: Classifier) -> Plan:
    """The one model with the lowest terminal loss that a search over every user's data finds.

    A fixed model is always right or always wrong about a user. So where users act independently,
    a group's terminal density is linear in its accuracy, and two simulations give that line.
    The search descends an ever sharper smooth loss from many starts, then nudges the best
    result at random on the exact loss.
    """
    users = system.population.users
    always = torch.ones(system.horizon, len(users), dtype=torch.bool)
    high, low = (system.trajectories(right, _PROBES)[-1].mean(0) for right in (always, ~always))
    shares = (users.groups[:, None] == torch.arange(len(system.sizes))) / system.sizes

    def loss(right: Tensor) -> Tensor:
        return density_loss(low + (high - low) * (right @ shares), system.sizes)

    def best(candidates: Tensor) -> Tensor:
        right = classifier.predict(candidates, users.features) == users.labels
        return candidates[loss(right.float()).argmin()]

    weights = torch.stack([classifier.initial() for _ in range(_STARTS)]).requires_grad_()
    optimiser = torch.optim.Adam([weights], 0.1)
    for sharpness in np.geomspace(1, 60, _DESCENT_STEPS).tolist():
        optimiser.param_groups[0]["lr"] = 0.2 / sharpness**0.5
        optimiser.zero_grad()
        policy = classifier.sharpened(weights, users.features, sharpness)
        loss(of_label(policy, users.labels).exp()).sum().backward()
        optimiser.step()
    found = best(weights.detach())
    lengths = torch.cat([torch.zeros(1), torch.logspace(-3, -0.5, 2 * _STARTS)])[:, None]
    for _ in range(_NUDGES):
        found = best(found + lengths * found.std() * torch.randn(len(lengths), len(found)))
    return Plan(found.repeat(system.horizon, 1))
