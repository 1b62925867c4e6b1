"""The settings of `heal` for a language model."""

from collections.abc import Mapping
from typing import Annotated, Any, cast

from pydantic import BeforeValidator, PositiveInt, model_validator

from selfhealing.api.built import Built
from selfhealing.api.options import Options
from selfhealing.api.text import Rewriter
from selfhealing.harness.healing.settings import Loop, with_preset


class Tuning(Options):
    attack: Annotated[Rewriter, Built("attack")] = cast(Any, "edits")
    """Makes examples against the undefended model, from held-out training texts."""
    samples: PositiveInt = 200


class TextHealing(Loop):
    tune: Annotated[
        Tuning | None, BeforeValidator(lambda given: {} if given is True else given or None)
    ] = None

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        embedding = {"name": "tucker", "measure": "singular-values"}
        return {"embedding": embedding, "controller": "pid", **with_preset(given)}
