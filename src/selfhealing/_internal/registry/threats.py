"""Unions of threats and threats with a target, and any threat as an experiment file has it."""

from dataclasses import dataclass
from typing import Any

from selfhealing._internal.registry.lookup import describe
from selfhealing.api.threat import Ball, Corruption, MadeFromTest, SelfDescribing


@dataclass(frozen=True)
class Union:
    """Threats that a sample must all survive."""

    members: tuple[Any, ...]

    @property
    def settings(self) -> dict[str, Any]:
        return {"union": [threat_settings(member) for member in self.members]}


@dataclass(frozen=True)
class WithTarget:
    """A threat whose attacker must reach a given class, or a given class for each sample."""

    threat: Any
    target: int | str | tuple[int, ...]

    @property
    def settings(self) -> dict[str, Any]:
        return {**threat_settings(self.threat), "target": self.target}


def members(threat: Any) -> tuple[Any, ...]:
    """Return the threats of a union, or else the threat alone."""
    return threat.members if isinstance(threat, Union) else (threat,)


def without_target(threat: Any) -> Any:
    return threat.threat if isinstance(threat, WithTarget) else threat


def threat_settings(threat: Any) -> dict[str, Any]:
    """Return the threat as an experiment file has it."""
    if type(threat) is Ball:
        return threat.model_dump(mode="json")
    if isinstance(threat, SelfDescribing) and (settings := threat.settings):
        return settings
    return describe("corruption" if isinstance(threat, Corruption) else "threat", threat)


def from_test(threat: Any) -> bool:
    """Say whether the threat's fixed copies are made from the test samples themselves."""
    return isinstance(threat, MadeFromTest) and bool(threat.from_test)
