"""What the model-free policies share. An action is a prediction for each user who takes part."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from selfhealing.api.classifier import Classifier
from selfhealing.api.options import Plugin
from selfhealing.api.retention import Plan, Probability, Simulator
from selfhealing.plugins.policies.advantages import own_advantages, shared_advantages
from selfhealing.plugins.policies.episodes import (
    Episodes,
    divergence,
    first_model,
    interpolation,
    play,
    rounds_of,
)


@dataclass(frozen=True)
class PolicyBatch:
    """One round's experience, summed over episodes. Tensors are (horizon, classes, users)."""

    policy: Callable[[Tensor], Tensor]
    """From parameters to log-probabilities."""
    old: Tensor
    """The log-probabilities that the predictions were drawn with."""
    gains: Tensor
    """The positive advantages of each prediction, as a share of a mean over all that were made."""
    losses: Tensor
    """The negative ones."""
    visits: Tensor
    """(horizon, users): the share of all predictions that went to each."""

    def improvement(self, new: Tensor, clip: float | None = None) -> Tensor:
        """E[ratio·advantage] or, with `clip`, PPO's pessimistic form of it."""
        ratio = (new - self.old).clamp(max=20).exp()
        if clip is None:
            return (ratio * (self.gains + self.losses)).sum()
        upside, downside = ratio.clamp(max=1 + clip), ratio.clamp(min=1 - clip)
        return (upside * self.gains + downside * self.losses).sum()

    def distance(self, new: Tensor) -> Tensor:
        """The mean KL divergence from the old policy."""
        return (self.visits * divergence(self.old, new)).sum()


Update = Callable[[PolicyBatch, float], None]
"""Changes the parameters in place, given a batch and the share of training that is left."""


class Reinforcement(Plugin):
    """Predictions are drawn from the softmax while learning; the deployed models take its mode."""

    rounds: PositiveInt = 25
    """Updates. The budget's episodes are divided among them."""
    discount: Probability = 0.9
    """γ."""
    trace: Probability = 0.0
    """The λ of generalised advantage estimation, for the shared reward."""
    knots: PositiveInt = 1
    """Free models, evenly spaced in time and interpolated. 1 is a fixed model."""
    credit: Literal["shared", "user"] = "shared"
    """`shared` is the paper's one reward for all. `user` credits each user's own staying."""

    def learner(self, parameters: Tensor) -> Update:
        raise NotImplementedError

    def fit(self, simulator: Simulator, classifier: Classifier) -> Plan:
        blend = interpolation(self.knots, simulator.horizon)
        parameters = first_model(simulator, classifier).repeat(blend.shape[1], 1).requires_grad_()
        update = self.learner(parameters)
        # The baseline of a shared reward compares episodes, so a round needs two.
        rounds = rounds_of(simulator, min(self.rounds, max(1, simulator.episodes_left // 2)))
        for done, episodes in enumerate(rounds):
            played = play(simulator, classifier, blend @ parameters, episodes, explore=True)
            if played.present[:-1].any():
                batch = self._batch(played, simulator.sizes, classifier, blend, parameters)
                update(batch, 1 - done / len(rounds))
        return Plan(blend @ parameters.detach())

    def _batch(
        self, played: Episodes, sizes: Tensor, classifier: Classifier, blend: Tensor, now: Tensor
    ) -> PolicyBatch:
        def policy(parameters: Tensor) -> Tensor:
            return classifier.scores(blend @ parameters, played.users.features).log_softmax(1)

        if self.credit == "user":
            advantages = own_advantages(played, sizes, self.discount)
        else:
            advantages = shared_advantages(played, sizes, self.discount, self.trace)
        shares = played.present[:-1] / played.present[:-1].sum()
        spread = (shares * advantages.square()).sum().sqrt()
        weighted = shares * (advantages / (spread + 1e-12))
        old = policy(now.detach())
        gains, losses = (
            torch.zeros_like(old).scatter_add_(1, played.predictions, part)
            for part in (weighted.clamp(min=0), weighted.clamp(max=0))
        )
        return PolicyBatch(policy, old, gains, losses, shares.sum(1))
