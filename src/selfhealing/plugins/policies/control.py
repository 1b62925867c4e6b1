"""Optimal control of the densities on a learned surrogate (after Chen, 2024, Algorithm 3)."""

from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from selfhealing.api.classifier import Classifier
from selfhealing.api.options import Number, Plugin
from selfhealing.api.retention import Plan, Simulator
from selfhealing.api.table import TableRows
from selfhealing.plugins.policies.episodes import Episodes, interpolation, play, rounds_of
from selfhealing.plugins.policies.forecast import Forecaster, stages
from selfhealing.plugins.policies.planning import (
    SHARED_STARTS,
    Planner,
    refine,
    starting_models,
    training_sets,
)

_EVEN_EFFORT = 6
"""The even-handed model is searched for once, so it gets this many rounds' generations."""
_SPARE_DIRECTIONS = 2
"""Random ones, which let the search reach every linear model of two features."""


class OptimalControl(Plugin):
    """Each round fits the surrogate to all episodes so far, plans on it, and plays that plan.

    The first episodes sweep from one group's model to another's, so that the surrogate
    knows both sides of a collapse. It keeps the plan with the least expected loss on new draws of
    users, after adding what the surrogate got wrong when that plan was played.

    It keeps the data of every user that it has met, and plans `knots` models (2 by default), each
    for an equal stretch of time. An influx starts another. Raise `knots` to let groups be served in
    turn. It differs from the dissertation's Algorithm 3 in these ways:

    - The surrogate λ′ = g(κ)(1 − λ) + h(κ)λ follows each user, with one h for right predictions and
      one for wrong ones. g and h are fitted by isotonic regression on the group's error rate κ.
    - It takes gradient steps from several starts and ends with a random search, instead of
      maximising each Hamiltonian. Cross-validation (`folds`) stops the steps before they fit noise.

    - By default earlier steps count a little, and it has no χ² worst case and no KL term.
      `running`, `radius` and `trust` set them.
    """

    rounds: PositiveInt = 5
    """Plans to try, which share the budget's episodes. The first serves all groups evenly."""
    fresh: bool = True
    """Whether each round meets other users, if the table has enough. The paper has one set."""
    iterations: PositiveInt = 33
    """Gradient steps on the surrogate's objective in each round."""
    generations: NonNegativeInt = 10
    """Of the random search that follows them."""
    knots: PositiveInt = 2
    """Models, which each serve an equal stretch of time. The paper has one for each step."""
    folds: Literal[0] | Annotated[int, Field(ge=2, le=20)] = 3
    """Of the cross-validation that stops the descent. 0 fits the users met as closely as it can."""
    trust: Number = Field(default=0.0, ge=0)
    """The weight of the KL divergence from the model that a descent starts at."""
    running: Number = Field(default=0.1, ge=0)
    """The weight of each earlier step's loss beside the terminal loss. The paper's is 0."""
    sharpness: Number = Field(default=30.0, gt=0)
    """How closely the last gradient step's smooth loss follows the error rate. The first has 4."""
    radius: Number = Field(default=0.0, ge=0)
    """A multiple of the paper's χ² radius, (1/λ − 1)². With 0, κ is a group's error rate."""

    def fit(self, simulator: Simulator, classifier: Classifier) -> Plan:
        lengths = stages(self.knots, simulator.influx)
        first, *rounds = rounds_of(simulator, self.rounds + 1)
        users = simulator.reset(first).users
        models = starting_models(users, classifier, training_sets(users, 0))[:, 0]
        sweep = (
            interpolation(len(models) - SHARED_STARTS, simulator.horizon) @ models[SHARED_STARTS:]
        )

        def played(weights: Tensor, episodes: int) -> Episodes:
            return play(simulator, classifier, weights, episodes, False, self.fresh)

        history, repeats = [played(sweep, first)], torch.tensor(lengths)
        kept, tried = models[0].repeat(len(lengths), 1), list[Tensor]()

        def refitted() -> Planner:
            forecaster = Forecaster.fit(history, simulator, classifier, self.radius)
            return Planner(forecaster, classifier, lengths, self.running)

        planner = refitted()
        starts = self._starts(planner.forecaster.users, classifier, len(lengths))
        directions = torch.cat([starts[:, 0, 0], torch.randn(_SPARE_DIRECTIONS, len(models[0]))])
        # A rescue can be a narrow peak on a plateau. If so, it is near the most even-handed model.
        even = starts[0, 0, :1]
        even = refine(planner.worst_risk, even, directions, _EVEN_EFFORT * self.generations)

        def improved() -> Tensor:
            nonlocal even
            even = refine(planner.worst_risk, even, directions, self.generations)
            found = planner.descend(starts, self.folds, self.iterations, self.sharpness, self.trust)
            candidates = torch.stack([found, kept, even.expand_as(kept)])
            found = candidates[planner.expected_cost(candidates).argmin()]
            return refine(planner.expected_cost, found, directions, self.generations)

        for number, episodes in enumerate(rounds):
            tried.append(even.expand_as(kept) if number == 0 and len(rounds) > 1 else improved())
            history.append(played(tried[-1].repeat_interleave(repeats, 0), episodes))
            planner = refitted()
            errors = torch.stack([*map(planner.forecast_error, tried, history[1:])])
            kept = tried[int((planner.expected_cost(torch.stack(tried)) + errors).argmin())]
        forecaster = planner.forecaster
        forecast = [forecaster.start[None], forecaster.densities(planner.right(kept), lengths)]
        return Plan(kept.repeat_interleave(repeats, 0), torch.cat(forecast))

    def _starts(self, users: TableRows, classifier: Classifier, count: int) -> Tensor:
        """(starts, 1 + folds, stages, size): fixed models, and one in which groups take turns."""
        models = starting_models(users, classifier, training_sets(users, self.folds))
        fixed, own = models[:, :, None].expand(-1, -1, count, -1), models[SHARED_STARTS:]
        if count <= len(own):
            return fixed
        turns = own[torch.arange(count) % len(own)].transpose(0, 1)
        return torch.cat([fixed, turns[None]])
