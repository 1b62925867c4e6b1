"""How a threat and a time budget reach the trainer."""

from collections.abc import Mapping
from typing import Any

from selfhealing._internal.registry.lookup import name_of, option_names
from selfhealing._internal.registry.threats import WithTarget, members, without_target
from selfhealing.api.data import DisturbingTrainer, ThreatTrainer
from selfhealing.api.errors import InputError
from selfhealing.api.threat import Ball, Corruption

_CORRUPTING_TRAINER = "guarded-at"
"""It applies a corruption itself, so that its checks see clean samples too."""
_PGD_AT = {"steps": 2, "clean_share": 0.1, "epochs": 6, "batch_size": 64}
"""A controller starts from a trained model, so `pgd-at` needs less here than from scratch."""
_CORRUPTION_EPOCHS = 3
"""A corruption doesn't fight back, so it is learned in half the epochs of an attack."""
_MOST_TIMED_EPOCHS = 200
"""On small data, more would only overfit, so fitting then ends before its time budget does."""


def trainer_against(given: Mapping[str, Any], default_name: str) -> Any:
    """Return the trainer's table, with the threat and the time budget that `heal` was `given`."""
    trainer, minutes = given.get("trainer", {}), given.get("minutes")
    if isinstance(trainer, str):
        trainer = {"name": trainer}
    if not isinstance(trainer, Mapping):  # an instance
        if minutes is not None:
            raise InputError(
                "minutes: give the trainer as a name or a mapping, or set its own minutes"
            )
        return trainer
    name = str(trainer.get("name", default_name))
    defaults = _threat_options(name, given["threat"])
    if minutes is None:
        return {"name": name, **defaults, **trainer}
    if "minutes" not in option_names("trainer", name):
        raise InputError(f"minutes: the trainer {name} takes no time budget")
    if trainer.get("minutes") not in (None, minutes):
        raise InputError("minutes and the trainer's own minutes differ: give one")
    epochs = _MOST_TIMED_EPOCHS if trainer.get("epochs") is None else trainer["epochs"]
    return {"name": name, **defaults, **trainer, "epochs": epochs, "minutes": minutes}


def _threat_options(name: str, threat: Any) -> dict[str, Any]:
    """Return the options that make the trainer `name` fit against `threat`."""
    if isinstance(threat, Corruption):
        threats = {"threats": (threat,)} if name == _CORRUPTING_TRAINER else {}
        return {"epochs": _CORRUPTION_EPOCHS, **threats}
    takes = option_names("trainer", name)
    options: dict[str, Any] = dict(_PGD_AT) if name == "pgd-at" else {}
    if type(threat) is Ball and "eps" in takes:
        options |= threat.model_dump()
    elif "threats" in takes:
        options["threats"] = tuple(map(without_target, members(threat)))
    elif "eps" in takes:
        raise InputError(f"the trainer {name} takes only a norm and eps as the threat")
    return options


def check_meets_threat(trainer: Any, threat: Any) -> None:
    """Refuse a trainer that would ignore the threat, or attack with another budget."""
    if any(isinstance(member, WithTarget) for member in members(threat)):
        raise InputError("fitting defends against every wrong class: give the threat no target")
    name = name_of("trainer", trainer)
    if isinstance(trainer, DisturbingTrainer):
        raise InputError(f"the trainer {name} has disturbances of its own, and takes no threat")
    if isinstance(trainer, ThreatTrainer) and trainer.threats:
        has_budget = isinstance(trainer, Ball) and trainer.eps
        agrees = trainer.threats == members(threat) and not has_budget
    elif isinstance(trainer, Ball):
        agrees = type(threat) is Ball and (trainer.norm, trainer.eps) == (threat.norm, threat.eps)
    elif isinstance(threat, Corruption):
        agrees = True  # it is handed corrupted samples
    else:
        raise InputError(f"the trainer {name} has no attack, so it would ignore the threat")
    if not agrees:
        raise InputError(f"the trainer {name} has a budget of its own: give it as the threat alone")
