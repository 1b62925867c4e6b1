"""The settings of `heal` for a language model."""

from collections.abc import Mapping
from typing import Annotated, Any, cast

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from selfhealing._registry.fields import Built
from selfhealing.api.options import Number, Options
from selfhealing.api.text import Rewriter, TextTrainer
from selfhealing.harness.healing.settings import Loop, with_preset

_TRAINER = "attack-rounds"
_CORRECTION = {"name": "residual", "hidden": 32}
"""So narrow that it adds about 1% to the work of a model of BERT's width."""


class Tuning(Options):
    attack: Annotated[Rewriter, Built("attack")] = cast(Any, "edits")
    """Makes examples against the undefended model, from held-out training texts."""
    samples: PositiveInt = 200


class TextHealing(Loop):
    tune: Annotated[
        Tuning | None, BeforeValidator(lambda given: {} if given is True else given or None)
    ] = None

    threat: tuple[Annotated[Rewriter, Built("attack")], ...] | None = Field(None, min_length=1)
    """The attacks to fit against."""
    trainer: Annotated[TextTrainer, Built("trainer")] | None = None
    minutes: Number | None = Field(default=None, gt=0)
    """The time budget for training against the threat."""

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        settings = with_preset(given)
        if "smoothing" in settings:
            raise ValueError("smoothing adds noise to numbers, so it doesn't apply to texts")
        if "threat" not in settings:
            if settings.keys() & {"trainer", "minutes"}:
                raise ValueError("trainer and minutes are for fitting against a threat: give one")
            embedding = {"name": "tucker", "measure": "singular-values"}
            return {"embedding": embedding, "controller": "pid", **settings}
        if settings.get("tune"):
            raise ValueError("tune is for subspaces of clean states: give it or a threat")
        threat = settings["threat"]
        attacks = list(threat) if isinstance(threat, list | tuple) else [threat]
        if any(isinstance(each, Mapping) and each.keys() & {"norm", "eps"} for each in attacks):
            raise ValueError("a threat to texts is an attack, such as 'edits', not a norm")
        own = {"threat": attacks, "trainer": _trainer(settings, attacks)}
        return {"embedding": _CORRECTION, "controller": "learned", **settings, **own}


def _trainer(settings: Mapping[str, Any], attacks: list[Any]) -> Any:
    """The default trainer's table, with the threat and the time in it. Another is left as given."""
    given = settings.get("trainer", {})
    table = {"name": given} if isinstance(given, str) else given
    if not isinstance(table, Mapping) or table.get("name", _TRAINER) != _TRAINER:
        if "minutes" in settings:
            raise ValueError(f"minutes is for the trainer {_TRAINER}")
        return given
    return {"name": _TRAINER, "attack": attacks, "minutes": settings.get("minutes"), **table}
