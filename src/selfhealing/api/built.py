"""Options whose values are other plugins."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

from pydantic_core import CoreSchema, core_schema


@dataclass(frozen=True)
class Built:
    """Marks a field as a plugin of one kind: `Annotated[Attack, Built("attack")]`.

    The field then takes a name, a mapping with `name` and options, or an instance.
    """

    kind: str

    def __get_pydantic_core_schema__(self, source: Any, _handler: object) -> CoreSchema:
        protocol = source if Protocol in getattr(source, "__bases__", ()) else None
        return core_schema.no_info_plain_validator_function(
            lambda spec: _registry().build(self.kind, spec, protocol),
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda plugin: _registry().describe(self.kind, plugin)
            ),
        )


def _registry() -> Any:
    """Found when a value is checked, so that a plugin's module never imports the harness."""
    return import_module("selfhealing.harness.registry")
