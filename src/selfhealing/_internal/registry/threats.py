"""Unions of threats and threats with a target, and any threat as an experiment file has it."""

from dataclasses import dataclass
from typing import Any

from selfhealing._internal.registry.lookup import describe
from selfhealing.api.threat import Ball


@dataclass(frozen=True)
class Union:
    """Threats that a sample must all survive."""

    members: tuple[Any, ...]

    @property
    def settings(self) -> dict[str, Any]:
        return {"union": [threat_settings(each) for each in self.members]}


@dataclass(frozen=True)
class WithTarget:
    """A threat whose attacker must reach a given class, or a given class for each sample."""

    threat: Any
    target: int | str | tuple[int, ...]

    @property
    def settings(self) -> dict[str, Any]:
        return {**threat_settings(self.threat), "target": self.target}


def members(threat: Any) -> tuple[Any, ...]:
    return threat.members if isinstance(threat, Union) else (threat,)


def without_target(threat: Any) -> Any:
    return threat.threat if isinstance(threat, WithTarget) else threat


def threat_settings(threat: Any) -> dict[str, Any]:
    """The threat as an experiment file has it."""
    if type(threat) is Ball:
        return threat.model_dump(mode="json")
    own: dict[str, Any] | None = getattr(threat, "settings", None)
    return own or describe("corruption" if hasattr(threat, "apply") else "threat", threat)
