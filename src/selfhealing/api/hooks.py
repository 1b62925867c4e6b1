"""The pluggy hooks through which every part, built-in or not, is registered."""

from collections.abc import Iterable
from dataclasses import dataclass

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
