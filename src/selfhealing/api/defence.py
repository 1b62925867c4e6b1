"""The protocol of a defence that isn't healing: anything that makes one module from another."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from torch import nn

from selfhealing.api.data import Splits


@runtime_checkable
class Defence(Protocol):
    """A function with the arguments of `defend` is a defence too."""

    def defend(self, model: nn.Module, data: Splits) -> nn.Module:
        """A module with the inputs and scores of `model`, which is a copy that it may change.

        `data` holds training samples alone, in both its parts. The caller seeds torch's global
        generator. Raise `InputError` for a model that the defence can't work on. Whatever the
        module changes as it runs belongs in its buffers, which are put back after each shard.
        """


@runtime_checkable
class ThreatAwareDefence(Protocol):
    """A defence that wants to know the threats that it will be tested under."""

    def against(self, threats: Sequence[Any]) -> Any:
        """Return the defence that an experiment with these threats uses in place of this one."""
