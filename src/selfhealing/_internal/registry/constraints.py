"""An option that lists constraints, as users write them."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from selfhealing._internal.registry.fields import Built
from selfhealing.api.options import Options, parse
from selfhealing.api.requirements import Constraint


def _function(spec: Any) -> Any:
    if isinstance(spec, Mapping) and "function" in spec:
        return {"name": "function", **spec}
    plain = callable(spec) and not isinstance(spec, Constraint | type)
    return {"name": "function", "function": spec} if plain else spec


def listed(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


Constraints = Annotated[
    tuple[Annotated[Constraint, Built("constraint"), BeforeValidator(_function)], ...],
    BeforeValidator(listed),
]
"""An option that lists constraints: by name and options, or as plain functions."""


class _Listed(Options):
    requirements: Constraints


def constraints_of(given: Any) -> tuple[Constraint, ...]:
    """The constraints that a user's `requirements` stand for."""
    return parse(_Listed, {"requirements": given}).requirements
