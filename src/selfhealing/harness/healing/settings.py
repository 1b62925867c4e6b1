"""The settings of `heal`, which are also those of a defence in an experiment."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, model_validator

from selfhealing.api.built import Built
from selfhealing.api.control import Controller, Embedding
from selfhealing.api.data import Trainer
from selfhealing.api.errors import unknown
from selfhealing.api.options import Number, Options, parse
from selfhealing.api.threat import Ball, Corruption
from selfhealing.harness.healing.smoothed import Smoothing
from selfhealing.harness.registry import describe, installed
from selfhealing.harness.threats import ThreatField, members, parse_threat, unaimed

_ADVERSARIAL = {"name": "pgd-at", "steps": 2, "clean_share": 0.1, "epochs": 6, "batch_size": 64}


PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "paper-pmp": {
        "embedding": {"name": "fcn"},
        "controller": {"name": "pmp", "solver": "msa", "outer": 3, "inner": 10, "c": 0.001},
    },
    "paper-pid": {
        "embedding": {
            "name": "tucker",
            "modes": "features",
            "measure": "singular-values",
            "variance": 0.99,
        },
        "controller": {"name": "pid", "kp": 0.5, "ki": 0.0, "kd": 0.5},
    },
}


def with_preset(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were given, over their preset's. A table without a name adds to it."""
    settings = {key: value for key, value in given.items() if value is not None}
    name = settings.get("preset")
    if name is not None and str(name) not in PRESETS:
        raise unknown("preset", name, PRESETS)
    for key, default in PRESETS.get(str(name), {}).items():
        own = settings.get(key, {})
        settings[key] = (
            {**default, **own} if isinstance(own, Mapping) and "name" not in own else own
        )
    return settings


class Loop(Options):
    """The settings that images and texts share."""

    preset: str | None = None
    sites: tuple[str, ...] | None = None
    embedding: Annotated[Embedding, Built("embedding")]
    controller: Annotated[Controller, Built("controller")]
    max_drop: Number = Field(default=0.02, ge=0, lt=1)


class _Aim(Options):
    threat: ThreatField | None = None
    smoothing: Smoothing | None = None


class Healing(Loop, _Aim):
    trainer: Annotated[Trainer, Built("trainer")] | None = None
    batch_size: int = Field(default=128, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, given: Any) -> Any:
        """The defaults that depend on whether there is a threat."""
        if not isinstance(given, Mapping):
            return given
        settings = with_preset(given)
        aim = parse(_Aim, {key: settings.get(key) for key in _Aim.model_fields})
        if aim.smoothing is not None:
            noise = {"name": "gaussian-noise", "std": aim.smoothing.sigma}
            if aim.threat is not None and describe("corruption", aim.threat) != noise:
                raise ValueError("smoothing fits on its own noise, so give no threat with it")
            settings["threat"] = noise
        if "threat" not in settings:
            if "trainer" in settings:
                raise ValueError("a trainer needs a threat to fit against")
            return {"embedding": "pca", "controller": "riccati", **settings}
        trainer = _trainer(settings.get("trainer", {}), parse_threat(settings["threat"]))
        return {"embedding": "residual", "controller": "learned", **settings, "trainer": trainer}


def _trainer(given: Any, threat: Any) -> Any:
    """The trainer's table, with the threat in it if it has an attack of its own.

    A target is dropped: fitting against every wrong class covers it.
    """
    table = {"name": given} if isinstance(given, str) else given
    if not isinstance(table, Mapping):
        return table
    if isinstance(threat, Corruption):
        return {"name": "erm", "epochs": 3, **table}
    name = str(table.get("name", _ADVERSARIAL["name"]))
    options = getattr(installed().find("trainer", name).load(), "model_fields", {})
    own = dict(_ADVERSARIAL) if name == _ADVERSARIAL["name"] else {}
    if type(threat) is Ball and "eps" in options:
        own |= threat.model_dump()
    elif "threats" in options:
        own["threats"] = tuple(map(unaimed, members(threat)))
    elif "eps" in options:
        raise ValueError(f"the trainer {name} takes only a norm and eps as the threat")
    return {**own, **table}
