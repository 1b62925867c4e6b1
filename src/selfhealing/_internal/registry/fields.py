"""Options whose values are other plugins."""

from dataclasses import dataclass
from typing import Any, Protocol

from pydantic_core import CoreSchema, core_schema

from selfhealing._internal.registry.lookup import build, describe


@dataclass(frozen=True)
class Built:
    """Marks a field as a plugin of one kind: `Annotated[Attack, Built("attack")]`.

    The field then takes a name, a mapping with `name` and options, or an instance.
    """

    kind: str

    def __get_pydantic_core_schema__(self, source: Any, _handler: object) -> CoreSchema:
        protocol = source if Protocol in getattr(source, "__bases__", ()) else None
        return core_schema.no_info_plain_validator_function(
            lambda spec: build(self.kind, spec, protocol),
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda plugin: describe(self.kind, plugin)
            ),
        )
