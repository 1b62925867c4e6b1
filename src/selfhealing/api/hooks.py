"""The pluggy hooks through which every part, built-in or not, is registered."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pluggy

PROJECT = "selfhealing"
hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@dataclass(frozen=True)
class Ref:
    """A named plugin that is imported only when it is used."""

    name: str
    target: str | type
    """`"module:attribute"` or the class itself; for an experiment, its TOML file's path."""
    summary: str = ""
    needs: tuple[str, ...] = ()
    """Top-level modules that must be installed."""
    install: str = ""
    """The command that installs them."""
    example: Mapping[str, Any] = field(default_factory=dict)
    """Options for `selfhealing check`, if it needs any or its defaults are slow."""
    heavy: bool = False
    """Whether it needs files, downloads or minutes, so that `check` runs it only by name."""


def extra(name: str) -> str:
    """The command that installs one of this package's extras."""
    return f"pip install '{PROJECT}[{name}]'"


HOOKS = {
    "attack": "register_attacks",
    "claim": "register_claims",
    "constraint": "register_constraints",
    "controller": "register_controllers",
    "corruption": "register_corruptions",
    "dataset": "register_datasets",
    "dynamics": "register_dynamics",
    "embedding": "register_embeddings",
    "experiment": "register_experiments",
    "model": "register_models",
    "policy": "register_policies",
    "trainer": "register_trainers",
}
"""Each kind of plugin, with the hook that lists plugins of that kind."""


def _specification() -> object:
    def register() -> Iterable[Ref]:
        """Return or yield a `Ref` for each plugin of this kind."""
        return ()

    return staticmethod(_hookspec(register))


Specifications = type("Specifications", (), {hook: _specification() for hook in HOOKS.values()})
