"""The population retention systems F1* and F2* of Chen (2024), section 5.4.1."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from selfhealing.api.options import Plugin
from selfhealing.api.retention import Influx, Probability, State


class Churn(Plugin):
    """The options that both systems share."""

    comeback: Probability = 0.1
    """The chance that an absent user returns at each step."""
    influx: tuple[Influx, ...] = ()
    """Scheduled arrivals, each with a `step`, a `group` and a `share` of its absent users."""


class Bernoulli(Churn):
    """Each user stays with a chance that depends on their last prediction."""

    stay_right: Probability = 0.995
    """The chance of staying after a right prediction."""
    stay_wrong: Probability = 0.5
    """The chance of staying after a wrong one."""

    def step(self, state: State, right: Tensor, groups: Tensor, random: torch.Generator) -> State:
        draw = torch.rand(right.shape, generator=random)
        stays = (right & (draw < self.stay_right)) | (~right & (draw < self.stay_wrong))
        returns = ~state.present & (draw < self.comeback)
        return State((state.present & stays) | returns, state.memory)


class ThreeStrikes(Churn):
    """A user leaves after a run of wrong predictions, and returns with a clean slate."""

    strikes: PositiveInt = 3
    """The length of that run."""

    def step(self, state: State, right: Tensor, groups: Tensor, random: torch.Generator) -> State:
        run = (state.memory + 1) * (state.present & ~right)
        stays = state.present & (run < self.strikes)
        returns = ~state.present & (torch.rand(right.shape, generator=random) < self.comeback)
        return State(stays | returns, run * stays)
