"""The surrogate, applied to each user who was met: from models to the densities that they bring."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from selfhealing.api.classifier import Classifier
from selfhealing.api.retention import Simulator, floored, membership
from selfhealing.api.table import TableRows
from selfhealing.plugins.policies.episodes import Episodes, distinct
from selfhealing.plugins.policies.surrogate import DensityModel, Rate
from selfhealing.plugins.policies.worst_case import worst_case


def stages(knots: int, influx: Tensor) -> list[int]:
    """The number of steps that each model serves. An influx starts a new stage too."""
    horizon = len(influx)
    even = torch.linspace(0, horizon, min(knots, horizon) + 1).round().long()
    edges: list[int] = torch.cat([even, influx.any(1).nonzero()[:, 0] + 1]).unique().diff().tolist()
    return edges


def risks_of(right: Tensor, member: Tensor, densities: Tensor, radius: float) -> Tensor:
    """κ (..., groups): the χ² worst-case error rate of the users that `member` marks."""
    if radius:
        return worst_case(1 - right.unsqueeze(-2), member, densities, radius)
    return 1 - _summed(right, member) / member.sum(-1).clamp(min=1)


def _summed(values: Tensor, member: Tensor) -> Tensor:
    return (values.unsqueeze(-2) * member).sum(-1)


@dataclass(frozen=True)
class Forecaster:
    """Its state is each user's chance of taking part, so it knows who is lost as well as how many.

    Users whose prediction is right follow one `DensityModel`, and the others another. Both may
    depend on the group's risk. That covers churn by one's own mistakes and by word of mouth.
    """

    users: TableRows
    served: DensityModel
    failed: DensityModel
    start: Tensor
    sizes: Tensor
    influx: Tensor
    radius: float

    @classmethod
    def fit(
        cls, history: Sequence[Episodes], simulator: Simulator, model: Classifier, radius: float
    ) -> "Forecaster":
        """From the counts of users who stayed and joined, at steps without an influx."""
        users, sizes = distinct([played.users for played in history]), simulator.sizes
        risks = []
        for played in history:
            own, member = played.users, membership(played.users.groups, len(sizes))
            right = (model.predict(played.weights, own.features) == own.labels).float()
            densities = floored(played.densities[:-1].mean(1), sizes)
            risks.append(risks_of(right, member, densities, radius))
        counts = torch.cat(
            [_transitions(each, sizes) * (simulator.influx == 0) for each in history], 2
        )
        stay_right, stay_wrong, joining = (
            Rate.fit(torch.cat(risks), successes, trials, otherwise)
            for (successes, trials), otherwise in zip(counts, (1.0, 0.0, 0.0), strict=True)
        )
        served, failed = DensityModel(joining, stay_right), DensityModel(joining, stay_wrong)
        start = history[0].densities[0].mean(0)
        return cls(users, served, failed, start, sizes, simulator.influx, radius)

    def densities(
        self,
        right: Tensor,
        lengths: Sequence[int],
        among: Tensor | None = None,
        doubt: Tensor | None = None,
    ) -> Tensor:
        """(..., horizon, groups), from how right each stage's model is: (..., stages, users).

        `among` (..., users) marks the users who stand for their groups, and `doubt` (...) raises
        each risk by so many standard deviations of its difference from a new draw's. Within a
        stage the system is linear, so its steps are taken at once. Autograd through this is the
        adjoint equation.
        """
        groups = membership(self.users.groups, len(self.sizes))
        member = groups if among is None else groups * among.unsqueeze(-2)
        totals = member.sum(-1).clamp(min=1).unsqueeze(-2)
        present, now, step, found = self.start @ groups, self.start, 0, []
        for served, length in zip(right.unbind(-2), lengths, strict=True):
            step += length
            risks = risks_of(served, member, floored(now, self.sizes), self.radius)
            if doubt is not None:
                variance = risks * (1 - risks) * (1 / totals[..., 0, :] + 1 / self.sizes)
                risks = risks + doubt[..., None] * variance.clamp(min=0).sqrt()
            path, after = torch.zeros(()), torch.zeros(())
            for model, share in ((self.served, served), (self.failed, 1 - served)):
                kept, gained = model.coefficients(risks, length)
                here = share * present
                path = path + kept * _summed(here, member).unsqueeze(-2)
                path = path + gained * _summed(share, member).unsqueeze(-2)
                if step < len(self.influx):
                    after = after + here * (kept[..., -1, :] @ groups)
                    after = after + share * (gained[..., -1, :] @ groups)
            path = path / totals
            found.append(path + self.influx[step - length : step] * (1 - path))
            present = after + (self.influx[step - 1] @ groups) * (1 - after)
            now = found[-1][..., -1, :]
        return torch.cat(found, -2)


def _transitions(played: Episodes, sizes: Tensor) -> Tensor:
    """(3, 2, horizon, groups): successes and trials of staying if right, if wrong, and joining."""
    member = membership(played.users.groups, len(sizes)).T
    before, after = played.present[:-1], played.present[1:]
    right = played.predictions == played.users.labels

    def counted(who: Tensor) -> Tensor:
        return who.sum(1, dtype=torch.float32) @ member

    absent = before.shape[1] * sizes - counted(before)
    pairs = [[counted(who & after), counted(who)] for who in (before & right, before & ~right)]
    return torch.stack([torch.stack(pair) for pair in [*pairs, [counted(after & ~before), absent]]])
