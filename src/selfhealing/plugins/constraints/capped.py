"""The cap of a constraint on a mean of values that have no upper limit."""

from dataclasses import replace

from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin
from selfhealing.api.requirements import Requirement


class Capped(Plugin):
    cap: Number | None = None
    """A sample's value counts as at most this. Without it, the verdict states a far higher one."""

    def capped(self, requirement: Requirement) -> Requirement:
        if (cap := self.cap) is None:
            return requirement
        if requirement.per_sample or cap <= requirement.level:
            raise InputError("`cap` is for a level on a mean, and must lie above that level")
        return replace(
            requirement,
            names=tuple(f"{name}, capped at {cap:g}" for name in requirement.names),
            values=lambda batch: requirement.values(batch).clamp(max=cap),
            limits=(requirement.limits[0], cap),
        )
