"""Policies that retrain at each step on the users of that step, with no thought for the next."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from selfhealing.api.classifier import Classifier, of_label
from selfhealing.api.options import Number, Plugin
from selfhealing.api.retention import Observation, Plan, Simulator
from selfhealing.plugins.policies.solver import minimise
from selfhealing.plugins.policies.worst_case import worst_case

_SOFTNESS = 0.002
"""The temperature of minimax's smooth maximum. L-BFGS stalls at the kink of an exact one."""


class EmpiricalRisk(Plugin):
    """Minimises mean cross-entropy. The budget's episodes run side by side, and are pooled."""

    penalty: Number = Field(default=1e-3, ge=0)
    """The weight of ½‖θ‖²."""
    iterations: PositiveInt = 50
    """The most L-BFGS iterations for one model. Each starts from the model before."""

    def risk(self, losses: Tensor, counts: Tensor, densities: Tensor) -> Tensor:
        """What to minimise. `counts` (groups, users) says how often each user takes part."""
        return (counts @ losses).sum() / counts.sum()

    def retrain(self, classifier: Classifier, weights: Tensor, seen: Observation) -> Tensor:
        """The model for the users in `seen`. With nobody there, it stays as it is."""
        users = seen.users
        if not len(users):
            return weights
        groups = users.groups.unique()
        counts = (users.groups == groups[:, None]) * seen.present.sum(0).float()
        densities = seen.densities.mean(0)[groups]

        def objective(candidate: Tensor) -> Tensor:
            scores = classifier.scores(candidate, users.features)
            losses = -of_label(scores.log_softmax(0), users.labels)
            size = candidate.square().sum()
            return self.risk(losses, counts, densities) + self.penalty / 2 * size

        return minimise(objective, weights, self.iterations)

    def fit(self, simulator: Simulator, classifier: Classifier) -> Plan:
        seen = simulator.reset(simulator.episodes_left)
        models = [classifier.initial()]
        for _ in range(simulator.horizon):
            models.append(self.retrain(classifier, models[-1], seen))
            seen = simulator.step(classifier.predict(models[-1], seen.users.features))
        return Plan(torch.stack(models[1:]))


class Minimax(EmpiricalRisk):
    """Minimises the largest group loss, smoothed by at most 0.002·log(groups) for L-BFGS."""

    def risk(self, losses: Tensor, counts: Tensor, densities: Tensor) -> Tensor:
        return _SOFTNESS * (counts @ losses / counts.sum(1) / _SOFTNESS).logsumexp(0)


class DRO(EmpiricalRisk):
    """Minimises the mean over groups of the χ² worst-case loss, which grows as a group shrinks.

    The ball's radius is `radius`·(1/λ − 1)², where λ is the group's density.
    """

    radius: Number = Field(default=0.01, ge=0)
    """A multiple of the paper's radius, (1/λ − 1)². With 0, groups just count equally."""

    def risk(self, losses: Tensor, counts: Tensor, densities: Tensor) -> Tensor:
        return worst_case(losses, counts, densities, self.radius).mean()
