"""Playing a sequence of models in the simulator, for the policies that look ahead."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from selfhealing.api.classifier import Classifier
from selfhealing.api.retention import Simulator, density_loss
from selfhealing.api.table import TableRows
from selfhealing.plugins.policies.retraining import EmpiricalRisk


@dataclass(frozen=True)
class Episodes:
    """What was observed in episodes that ran side by side."""

    weights: Tensor
    """(horizon, size): the models that were deployed."""
    users: TableRows
    """Everyone who took part at some time, once each."""
    present: Tensor
    """(horizon + 1, episodes, users)"""
    predictions: Tensor
    """(horizon, episodes, users), meaningful where the user was present."""
    densities: Tensor
    """(horizon + 1, episodes, groups)"""


def first_model(simulator: Simulator, classifier: Classifier) -> Tensor:
    """Where the model-free policies start: ERM on the first users, or on those of one group.

    Conflicting groups make for local optima. So each of these models is tried for an episode,
    if that takes no more than half of the budget, and the one that ends best is chosen.
    """
    seen = simulator.reset(1)
    models = [EmpiricalRisk().retrain(classifier, classifier.initial(), seen)]
    if 2 * (len(simulator.sizes) + 1) > simulator.episodes_left:
        return models[0]
    for group in range(len(simulator.sizes)):
        own = replace(seen, present=seen.present & (seen.users.groups == group))
        models.append(EmpiricalRisk().retrain(classifier, models[0], own))

    def outcome(model: Tensor) -> float:
        played = play(simulator, classifier, model.expand(simulator.horizon, -1), 1, explore=False)
        return float(density_loss(played.densities[-1, 0], simulator.sizes))

    return min(models, key=outcome)


def interpolation(knots: int, horizon: int) -> Tensor:
    """(horizon, knots): blends models that are evenly spaced in time into one for each step."""
    spaced = torch.eye(min(knots, horizon))[None]
    return functional.interpolate(spaced, horizon, mode="linear", align_corners=True)[0].T


def rounds_of(simulator: Simulator, rounds: int) -> list[int]:
    """The whole budget as the number of episodes in each of at most `rounds` rounds."""
    episodes = torch.arange(simulator.episodes_left)
    return [len(part) for part in episodes.tensor_split(min(rounds, len(episodes)))]


@torch.no_grad()
def play(
    simulator: Simulator,
    classifier: Classifier,
    weights: Tensor,
    episodes: int,
    explore: bool,
    fresh: bool = False,
) -> Episodes:
    """Deploy `weights` (horizon, size). To `explore` is to draw predictions from the softmax."""
    everyone = int(simulator.sizes.sum())
    present = torch.zeros(simulator.horizon + 1, episodes, everyone, dtype=torch.bool)
    predictions = torch.zeros(simulator.horizon, episodes, everyone, dtype=torch.long)
    places = torch.zeros(0, dtype=torch.long)  # by id, in order of first appearance, or else -1
    newcomers, densities, met = [], [], 0
    seen = simulator.reset(episodes, fresh)
    for step in range(simulator.horizon + 1):
        ids = seen.users.ids
        room = int(ids.max()) + 1 - len(places) if len(ids) else 0
        places = functional.pad(places, (0, max(0, room)), value=-1)
        newcomers.append(new := seen.users.take((places[ids] < 0).nonzero()[:, 0]))
        places[new.ids], met = met + torch.arange(len(new)), met + len(new)
        present[step].index_copy_(1, places[ids], seen.present)
        densities.append(seen.densities)
        if step < simulator.horizon:
            scores = classifier.scores(weights[step], seen.users.features)
            chosen = _drawn(scores, episodes) if explore else scores.max(0).indices
            predictions[step].index_copy_(1, places[ids], chosen.expand(episodes, -1))
            seen = simulator.step(chosen)
    users = distinct(newcomers)
    return Episodes(
        weights, users, present[..., :met], predictions[..., :met], torch.stack(densities)
    )


def distinct(parts: Sequence[TableRows]) -> TableRows:
    """Each user of `parts` once, in order of first appearance."""
    users = TableRows(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))
    return users.take(torch.tensor(np.sort(np.unique(users.ids, return_index=True)[1])))


def _drawn(scores: Tensor, episodes: int) -> Tensor:
    thresholds = scores.softmax(0).cumsum(0)[:-1, None]
    return (torch.rand(episodes, scores.shape[1]) > thresholds).sum(0)


def divergence(old: Tensor, new: Tensor) -> Tensor:
    """KL(old ‖ new) for each user, from log-probabilities (..., classes, users)."""
    return (old.exp() * (old - new)).sum(-2)
