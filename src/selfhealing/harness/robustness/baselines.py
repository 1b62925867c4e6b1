"""A defence plugin in an experiment's `defences`, beside those that heal."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

from selfhealing._internal.registry.fields import Built
from selfhealing._internal.registry.lookup import describe, installed
from selfhealing.api.errors import InputError, brief
from selfhealing.api.options import Options

_HEALING_KEYS = {"embedding", "controller", "preset"}
"""A table with one of these heals, and its `name` is only a title."""


class Baseline(Options):
    defence: Annotated[Any, Built("defence")]
    label: str = ""
    """Its name in tables. The default is the plugin's."""

    @classmethod
    def read(cls, given: Any) -> "Baseline | None":
        """None for a table of healing's settings."""
        if not isinstance(given, Mapping):
            return given if isinstance(given, cls) else cls(defence=given)
        if _HEALING_KEYS & given.keys() or not installed().has("defence", str(given.get("name"))):
            return None
        table = dict(given)
        return cls(label=table.pop("label", ""), defence=table)

    @property
    def table(self) -> dict[str, Any]:
        return {**describe("defence", self.defence), "label": self.label}

    @property
    def title(self) -> str:
        return self.label or str(self.table["name"]).rpartition(":")[2]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Name the defence in whatever goes wrong inside the block."""
        try:
            yield
        except Exception as error:  # a plugin can fail in any way
            cause = error if isinstance(error, InputError) else brief(error)
            raise InputError(f"the defence {self.title!r} can't work here: {cause}") from error
