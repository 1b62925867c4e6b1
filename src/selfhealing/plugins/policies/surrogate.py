"""The surrogate system of Equation 5.10: λ' = g(κ)·(1 − λ) + h(κ)·λ for each group."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from selfhealing.api.classifier import Classifier, of_label
from selfhealing.api.retention import Simulator
from selfhealing.api.table import TableRows
from selfhealing.plugins.policies.episodes import Episodes
from selfhealing.plugins.policies.solver import minimise
from selfhealing.plugins.policies.worst_case import worst_case

_BOUNDS = ((-15.0, 15.0), (1e-3, 100.0))


@dataclass(frozen=True)
class Risks:
    """κ as a function of the models. The loss of a user is the chance of a wrong prediction."""

    users: TableRows
    members: Tensor
    """(groups, size of the largest): positions in `users`, padded with −1."""
    classifier: Classifier
    sharpness: float
    radius: float

    @classmethod
    def of(
        cls, users: TableRows, groups: int, classifier: Classifier, sharpness: float, radius: float
    ) -> "Risks":
        members = [(users.groups == group).nonzero()[:, 0] for group in range(groups)]
        padded = pad_sequence(members, batch_first=True, padding_value=-1)
        return cls(users, padded, classifier, sharpness, radius)

    def policy(self, weights: Tensor) -> Tensor:
        return self.classifier.sharpened(weights, self.users.features, self.sharpness)

    def __call__(self, policy: Tensor, densities: Tensor) -> Tensor:
        errors = 1 - of_label(policy, self.users.labels).exp()
        grouped = errors.index_select(-1, self.members.clamp(min=0).flatten())
        known = (self.members >= 0).to(errors.dtype)
        return worst_case(grouped.unflatten(-1, self.members.shape), known, densities, self.radius)


def _link(risk: Tensor) -> Tensor:
    return (0.1 + 0.8 * risk).logit()


@dataclass(frozen=True)
class Rate:
    """sigmoid(level − slope·logit(0.1 + 0.8κ)) with a positive slope, for a loss κ from 0 to 1.

    Under a fixed model, a group's steady density is linear in its error rate. The logit lets the
    surrogate say so; with κ itself in its place, it overrates what helping the worst-off brings.
    """

    level: float
    slope: float

    def __call__(self, risk: Tensor) -> Tensor:
        return (self.level - self.slope * _link(risk)).sigmoid()

    @classmethod
    def fit(cls, risks: Tensor, successes: Tensor, trials: Tensor) -> "Rate":
        """The rate under which the counts are likeliest."""
        shares = (successes / trials.clamp(min=1)).double()
        weights = (trials / trials.sum().clamp(min=1)).double()

        def surprise(line: Tensor) -> Tensor:
            logits = line[0] - line[1] * _link(risks.double())
            return functional.binary_cross_entropy_with_logits(
                logits, shares, weights, reduction="sum"
            )

        start = torch.stack([(weights * shares).sum().logit(1e-6), weights.new_ones(())])
        return cls(*minimise(surprise, start, 50, _BOUNDS).tolist())


@dataclass(frozen=True)
class DensityModel:
    """A model of densities alone. κ is the `worst_case` loss of a group at its density."""

    joining: Callable[[Tensor], Tensor]
    """g: the share of absent users who join."""
    staying: Callable[[Tensor], Tensor]
    """h: the share of present users who stay."""

    def __call__(self, densities: Tensor, risks: Tensor, influx: Tensor | float = 0.0) -> Tensor:
        """The next densities. The share `influx` of those who are then absent join as well."""
        moved = self.joining(risks) * (1 - densities) + self.staying(risks) * densities
        return moved + influx * (1 - moved)

    @classmethod
    def fit(cls, played: Episodes, risks: Tensor, simulator: Simulator) -> "DensityModel":
        """From the counts of users who joined and stayed, at steps without an influx."""
        member = (played.users.groups[:, None] == torch.arange(len(simulator.sizes))).float()
        counts = played.present.sum(1, dtype=torch.float32) @ member
        stayed = (played.present[:-1] & played.present[1:]).sum(1, dtype=torch.float32) @ member
        absent = played.present.shape[1] * simulator.sizes - counts[:-1]
        usual = simulator.influx == 0
        return cls(
            Rate.fit(risks, (counts[1:] - stayed) * usual, absent * usual),
            Rate.fit(risks, stayed * usual, counts[:-1] * usual),
        )
