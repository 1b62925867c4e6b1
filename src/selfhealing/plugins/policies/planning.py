"""Finding the models that the surrogate rates best, without fitting the users' noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from selfhealing.api.classifier import Classifier, of_label
from selfhealing.api.retention import density_loss, membership
from selfhealing.api.table import TableRows
from selfhealing.plugins.policies.episodes import Episodes, divergence
from selfhealing.plugins.policies.forecast import Forecaster, risks_of
from selfhealing.plugins.policies.solver import minimise, random_search

_FIRST_SHARPNESS = 4.0
"""Soft enough that every user has a gradient."""
_FIRST_RATE = 0.2
"""Adam's rate at sharpness 1, as a share of the weights' size. Sharper losses get smaller steps."""
_CHECK_EVERY = 4
"""Iterations between the candidates that are compared."""
_PENALTIES = (1e-3, 1e-2)
"""Of the starting models: ERM's default, and a stronger one for tables with many columns."""
SHARED_STARTS = len(_PENALTIES)
_START_ITERATIONS = 40
"""Of L-BFGS. A start needs no more than a rough fit."""
_DRAWS = torch.special.ndtri((torch.arange(9) + 0.5) / 9)
"""Equally likely draws of new users, each as the standard deviations by which its risks differ."""
_MOST_FAVOURED = 4
"""Groups that get a starting model of their own, so that cost doesn't grow with their number."""


def weighted_loss(densities: Tensor, sizes: Tensor, running: float) -> Tensor:
    """Of (..., horizon, groups), where each earlier step counts `running` times the last."""
    losses = density_loss(densities, sizes)
    total = losses[..., -1] + running * losses[..., :-1].sum(-1)
    return total / (1 + running * (losses.shape[-1] - 1))


def training_sets(users: TableRows, folds: int) -> Tensor:
    """(1 + folds, users): everyone, and then everyone but each fold."""
    fold = users.ids % max(folds, 1)
    return torch.cat([torch.ones(1, len(users)), 1 - membership(fold, folds)])


def starting_models(users: TableRows, classifier: Classifier, among: Tensor) -> Tensor:
    """(starts, sets, size): cross-entropy fits to each row of `among`.

    The first two weigh all groups equally. Each of the others serves one group, smallest first.
    """
    member = membership(users.groups, int(users.groups.max()) + 1)
    shares = member / member.sum(1, keepdim=True).clamp(min=1)
    favoured = shares[member.sum(1).argsort(stable=True)[:_MOST_FAVOURED]]
    importance = torch.cat([shares.sum(0).expand(len(_PENALTIES), -1), favoured])[:, None] * among
    importance = importance / importance.sum(-1, keepdim=True).clamp(min=1e-12)
    penalties = torch.tensor([*_PENALTIES, *[_PENALTIES[-1]] * len(favoured)])[:, None, None]

    def objective(weights: Tensor) -> Tensor:
        scores = classifier.scores(weights, users.features).log_softmax(-2)
        fit = -(of_label(scores, users.labels) * importance).sum()
        return fit + (penalties * weights.square()).sum() / 2

    start = classifier.initial().repeat(*importance.shape[:2], 1)
    return minimise(objective, start, _START_ITERATIONS)


@dataclass(frozen=True)
class Planner:
    """A plan is (stages, size): one model for each stage."""

    forecaster: Forecaster
    classifier: Classifier
    lengths: Sequence[int]
    running: float

    def right(self, plans: Tensor) -> Tensor:
        users = self.forecaster.users
        return (self.classifier.predict(plans, users.features) == users.labels).float()

    def cost(
        self, right: Tensor, among: Tensor | None = None, doubt: Tensor | None = None
    ) -> Tensor:
        densities = self.forecaster.densities(right, self.lengths, among, doubt)
        return weighted_loss(densities, self.forecaster.sizes, self.running)

    def expected_cost(self, plans: Tensor) -> Tensor:
        """The mean cost over new draws of the users."""
        return self.cost(self.right(plans).unsqueeze(-3), doubt=_DRAWS).mean(-1)

    def forecast_error(self, plan: Tensor, played: Episodes) -> Tensor:
        """By how much the simulator's cost exceeded the surrogate's, for the same users."""
        among = torch.isin(self.forecaster.users.ids, played.users.ids).float()
        densities = played.densities[1:].transpose(0, 1)
        measured = weighted_loss(densities, self.forecaster.sizes, self.running).mean()
        return measured - self.cost(self.right(plan), among)

    def worst_risk(self, plans: Tensor) -> Tensor:
        """The error rate of the group that the first stage serves worst."""
        users, start = self.forecaster.users, self.forecaster.start
        member = membership(users.groups, len(start))
        return risks_of(self.right(plans)[..., 0, :], member, start, 0).amax(-1)

    def descend(
        self, starts: Tensor, folds: int, iterations: int, sharpness: float, trust: float
    ) -> Tensor:
        """The best plan on the way down from `starts`, which are (starts, 1 + folds, stages, size).

        The costs are those of the real decisions, and their gradients those of ever sharper soft
        ones. Copies that each leave out a fold descend alongside. The start and the iteration are
        chosen by the worse of two costs: on the users fitted to, and on the users left out.
        """
        users = self.forecaster.users
        among = training_sets(users, folds)
        plans = (starts / starts.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-6)).clone()
        anchor = self.classifier.sharpened(plans, users.features, _FIRST_SHARPNESS)
        optimiser = torch.optim.Adam([plans.requires_grad_()])
        best, record = plans[0, 0].detach().clone(), torch.inf
        for done, sharp in enumerate(
            np.geomspace(_FIRST_SHARPNESS, sharpness, iterations).tolist()
        ):
            policy = self.classifier.sharpened(plans, users.features, sharp)
            soft = of_label(policy, users.labels).exp()
            hard = (of_label(policy, users.labels) >= policy.amax(-2)).float()
            costs = self.cost(hard + soft - soft.detach(), among)
            if done % _CHECK_EVERY == 0:
                scores = costs[:, 0].detach()
                if folds:
                    scores = scores.maximum(self.cost((hard * (1 - among[:, None])).sum(1)))
                if scores.min() < record:
                    best, record = plans[scores.argmin(), 0].detach().clone(), float(scores.min())
            if trust:
                now = self.classifier.sharpened(plans, users.features, _FIRST_SHARPNESS)
                costs = costs + trust * (divergence(anchor, now) * among[:, None]).mean((-2, -1))
            optimiser.param_groups[0]["lr"] = _FIRST_RATE / sharp**0.5
            optimiser.zero_grad()
            costs.sum().backward()
            optimiser.step()
        return best


def refine(
    cost: Callable[[Tensor], Tensor], plan: Tensor, directions: Tensor, generations: int
) -> Tensor:
    """A random search that shifts all stages alike, within the span of a few `directions`.

    Equation 5.7 asks for a global optimum, and error rates have many local ones. So few
    directions leave little room to fit noise.
    """
    basis = torch.linalg.qr(directions.T).Q.T * plan.norm(dim=-1).mean()

    def shifted(shifts: Tensor) -> Tensor:
        moved: Tensor = plan + (shifts @ basis).unsqueeze(-2)
        return moved

    origin = torch.zeros(len(basis))
    return shifted(random_search(lambda shifts: cost(shifted(shifts)), origin, generations))
