"""Dynamics in which a group's experience drives leaving and joining (Equations 5.1 and 5.10)."""

import torch
from pydantic import Field
from torch import Tensor

from selfhealing.api.options import Number, Plugin
from selfhealing.api.retention import Influx, Probability, State, membership


class WordOfMouth(Plugin):
    """Users stay and join by their group's satisfaction, sigmoid(steepness·(accuracy − threshold)).

    The accuracy is that of the group's present users, and 0 if there are none. Each chance moves
    linearly from its `low` value at satisfaction 0 to its `high` value at satisfaction 1.
    The defaults are fitted to ERM's results in Chen (2024) by benchmarks/retention_calibration.py.
    """

    threshold: Probability = 0.745
    """The accuracy at which a group is half satisfied. The default is that of the blobs."""
    steepness: Number = Field(default=300.0, ge=0)
    """How sharply satisfaction rises with accuracy."""
    stay_low: Probability = 0.536
    """The chance that a user of a dissatisfied group stays."""
    stay_high: Probability = 1.0
    """The chance that a user of a satisfied group stays."""
    join_low: Probability = 0.194
    """The chance that an absent user of a dissatisfied group joins."""
    join_high: Probability = 0.309
    """The chance that an absent user of a satisfied group joins."""
    influx: tuple[Influx, ...] = ()
    """Scheduled arrivals, each with a `step`, a `group` and a `share` of its absent users."""

    def step(self, state: State, right: Tensor, groups: Tensor, random: torch.Generator) -> State:
        member = membership(groups, int(groups.max()) + 1)
        present = state.present.float()
        accuracy = (right.float() @ member.T) / (present @ member.T).clamp(min=1)
        satisfaction = (self.steepness * (accuracy - self.threshold)).sigmoid()
        stay = self.stay_low + (self.stay_high - self.stay_low) * satisfaction
        join = self.join_low + (self.join_high - self.join_low) * satisfaction
        chance = torch.lerp(join @ member, stay @ member, present)
        return State(torch.rand(right.shape, generator=random) < chance, state.memory)
