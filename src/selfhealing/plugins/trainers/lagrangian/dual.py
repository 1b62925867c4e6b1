"""The dual side of the Lagrangian, which `train` and a user's own loop share."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from selfhealing.plugins.trainers.lagrangian.multipliers import Multipliers, weighted
from selfhealing.plugins.trainers.lagrangian.options import LagrangianOptions

_LEAST_NEW_SLACK = 0.1
"""A batch's least weight in the moving average of the slack, which so spans ten steps at most."""


@dataclass(frozen=True)
class Dual:
    options: LagrangianOptions
    multipliers: Sequence[Multipliers]

    def ascend(
        self, slacks: Sequence[Tensor], rows: Tensor, share: float = 0.0, decay: float = 1.0
    ) -> list[Tensor]:
        """Move the multipliers by a batch that is this `share` of the data. Return the weights."""
        weights = []
        for own, slack in zip(self.multipliers, slacks, strict=True):
            if not own.requirement.per_sample:
                own.mean_slack = own.mean_slack.lerp(slack, max(_LEAST_NEW_SLACK, share))
            weights.append(self.options.weights(own, slack, rows, decay))
        return weights

    def standing_weights(self, rows: Tensor) -> list[Tensor]:
        """Return the weights of the constraints on means, without moving the multipliers."""
        return [self.options.weights(own, own.mean_slack, rows, 0.0) for own in self.multipliers]


def penalised(loss: Tensor, terms: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    for own, weight in zip(terms, weights, strict=True):
        loss = loss + weighted(own, weight)
    return loss
