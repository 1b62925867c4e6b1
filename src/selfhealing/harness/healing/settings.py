"""The settings of `heal`, which are also those of a defence in an experiment."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, model_validator

from selfhealing._registry.fields import Built
from selfhealing._registry.lookup import describe, installed
from selfhealing.api.control import Controller, Embedding
from selfhealing.api.data import Trainer
from selfhealing.api.errors import unknown
from selfhealing.api.options import Number, Options, parse
from selfhealing.api.threat import Ball, Corruption
from selfhealing.harness.healing.smoothed import Smoothing
from selfhealing.harness.inputs.threats import ThreatField, members, parse_threat, without_target

_DEFAULT_TRAINER = "guarded-at"
_PGD_AT = {"steps": 2, "clean_share": 0.1, "epochs": 6, "batch_size": 64}
"""A controller starts from a trained model, so `pgd-at` needs less here than from scratch."""
_CORRUPTION_EPOCHS = 3
"""A corruption doesn't fight back, so it is learned in half the epochs of an attack."""
_MOST_TIMED_EPOCHS = 200
"""On small data, more would only overfit, so fitting then ends before its time budget does."""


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
    minutes: Number | None = Field(default=None, gt=0)
    """The time budget for fitting against the threat."""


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
            if aim.minutes is not None:
                raise ValueError("minutes is the time for fitting against a threat: give one")
            return {"embedding": "pca", "controller": "riccati", **settings}
        asked = settings.get("trainer", {})
        trainer = _trainer(asked, parse_threat(settings["threat"]), aim.smoothing is not None)
        trainer = _timed(trainer, asked, aim.minutes)
        return {"embedding": "residual", "controller": "learned", **settings, "trainer": trainer}


def _trainer(given: Any, threat: Any, smoothing: bool) -> Any:
    """The trainer's table, with the threat in it if it has an attack of its own.

    A target is dropped: fitting against every wrong class covers it.
    """
    table = {"name": given} if isinstance(given, str) else given
    if not isinstance(table, Mapping):
        return table
    name = str(table.get("name", "erm" if smoothing else _DEFAULT_TRAINER))
    if isinstance(threat, Corruption):
        # The default trainer corrupts for itself. Any other is handed corrupted data.
        inside = {"threats": (threat,)} if name == _DEFAULT_TRAINER else {}
        return {"name": name, "epochs": _CORRUPTION_EPOCHS, **inside, **table}
    options = _options(name)
    own: dict[str, Any] = {"name": name, **(_PGD_AT if name == "pgd-at" else {})}
    if type(threat) is Ball and "eps" in options:
        own |= threat.model_dump()
    elif "threats" in options:
        own["threats"] = tuple(map(without_target, members(threat)))
    elif "eps" in options:
        raise ValueError(f"the trainer {name} takes only a norm and eps as the threat")
    return {**own, **table}


def _timed(trainer: Any, given: Any, minutes: Any) -> Any:
    """The trainer's table with the time budget, which then decides how many epochs there are."""
    if minutes is None:
        return trainer
    if not isinstance(trainer, Mapping):
        raise ValueError("minutes: give the trainer as a name or a mapping, or set its own minutes")
    if "minutes" not in _options(trainer["name"]):
        raise ValueError(f"minutes: the trainer {trainer['name']} takes no time budget")
    epochs = given.get("epochs") if isinstance(given, Mapping) else None
    return {
        **trainer,
        "epochs": _MOST_TIMED_EPOCHS if epochs is None else epochs,
        "minutes": minutes,
    }


def _options(trainer: str) -> Mapping[str, Any]:
    return getattr(installed().find("trainer", trainer).load(), "model_fields", {})
