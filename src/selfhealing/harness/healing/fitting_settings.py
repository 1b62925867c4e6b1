"""The defaults of `heal` on tensors, and how a threat and a time budget reach the trainer.

Against a threat, a model with 8 or more layers before its head is deep. Control then acts after
every layer, or after the normalisation that follows it, as a linear map of the features at each
position. Those maps hold at most a tenth of the model's weights. A shallow model gets a small
network at the input and after each top-level block, which is often larger than the model.

`embedding={"name": "residual", "size": 0.05}` changes the tenth. If you name `sites`, they get
networks, unless you add `"form": "affine"` to the embedding.

Fitting against a threat and smoothing hold the training data in memory, unless it is given as a
path. A float16 or bfloat16 model gets a float32 controller, and your own autocast is suspended
during fitting.

With `minutes`, the learning rate's schedule is fitted to the time. Reading the data once beforehand
comes on top, and on small data training ends sooner, after 200 passes. The result then depends on
the machine's speed. With `checkpoint`, a call that was killed resumes when you repeat it, and loses
at most one pass or five minutes. Ctrl-C loses only the last few steps. Experiments do this by
themselves.
"""

from collections.abc import Mapping
from typing import Any

from selfhealing._internal.registry.lookup import describe, installed, name_of
from selfhealing._internal.registry.threats import WithTarget, members, without_target
from selfhealing.api.errors import InputError
from selfhealing.api.options import parse
from selfhealing.api.threat import Ball, Corruption
from selfhealing.harness.healing.settings import HealSettings
from selfhealing.harness.healing.smoothing import Smoothing
from selfhealing.harness.inputs.threats import parse_threat

_DEFAULT_TRAINER = "guarded-at"
_PGD_AT = {"steps": 2, "clean_share": 0.1, "epochs": 6, "batch_size": 64}
"""A controller starts from a trained model, so `pgd-at` needs less here than from scratch."""
_CORRUPTION_EPOCHS = 3
"""A corruption doesn't fight back, so it is learned in half the epochs of an attack."""
_MOST_TIMED_EPOCHS = 200
"""On small data, more would only overfit, so fitting then ends before its time budget does."""


def completed(settings: dict[str, Any]) -> dict[str, Any]:
    """The defaults, which depend on whether there is a threat."""
    threat = parse_threat(settings["threat"]) if "threat" in settings else None
    if (smoothing := settings.get("smoothing")) is not None:
        if not isinstance(smoothing, Mapping):
            raise InputError("smoothing takes a mapping, such as {'sigma': 0.25}")
        noise = {"name": "gaussian-noise", "std": parse(Smoothing, smoothing, "smoothing").sigma}
        if threat is not None and describe("corruption", threat) != noise:
            raise InputError("smoothing fits on its own noise, so give no threat with it")
        threat = parse_threat(noise)
    embedding, controller = settings.get("embedding"), settings.get("controller")
    paired = _own_embedding(controller or (embedding is None and threat is None and "feedback"))
    if paired and threat is None:
        return {"embedding": paired, "controller": "feedback", **_under_disturbances(settings)}
    if "disturbances" in settings:
        raise InputError("disturbances are for feedback without a threat: give them as the threat")
    if threat is None:
        if "trainer" in settings:
            raise InputError("with this controller, a trainer needs a threat to fit against")
        if "minutes" in settings:
            raise InputError("with this controller, minutes is for fitting against a threat")
        return {"embedding": "pca", "controller": "riccati", **settings}
    asked = settings.get("trainer", {})
    trainer = _timed(_trainer(asked, threat, smoothing is not None), asked, settings.get("minutes"))
    own = {"threat": threat, "trainer": trainer}
    return {"embedding": paired or "residual", "controller": "learned", **settings, **own}


def _own_embedding(controller: Any) -> str | None:
    """The embedding that a controller goes with, if it names one."""
    name = controller.get("name") if isinstance(controller, Mapping) else controller
    known = isinstance(name, str) and installed().has("controller", name)
    kind = installed().find("controller", str(name)).load() if known else controller
    return getattr(kind, "embedding", None)


def _under_disturbances(settings: dict[str, Any]) -> dict[str, Any]:
    given = settings.get("trainer", {})
    trainer = {"name": given} if isinstance(given, str) else given
    own = {key: settings[key] for key in ("disturbances", "minutes") if key in settings}
    if isinstance(trainer, Mapping):
        trainer = {"name": "distillation", **trainer}
        if "disturbances" not in _options(trainer["name"]):
            raise InputError(f"the trainer {trainer['name']} needs a threat to fit against")
    for key, value in own.items():
        if not isinstance(trainer, dict) or trainer.get(key) not in (None, value):
            raise InputError(f"{key} is the trainer's own here: give it there alone")
        trainer[key] = value
    return {key: each for key, each in settings.items() if key != "disturbances"} | {
        "trainer": trainer
    }


def check_trainer_meets_threat(settings: HealSettings) -> None:
    """A trainer with an attack of its own must attack with the threat, and no other may."""
    threat, trainer = settings.threat, settings.trainer
    if threat is None:
        if trainer is not None and not hasattr(trainer, "disturbed"):
            raise InputError(f"the trainer {name_of('trainer', trainer)} needs a threat")
        return
    if any(isinstance(each, WithTarget) for each in members(threat)):
        raise InputError("fitting defends against every wrong class: give the threat no target")
    name = name_of("trainer", trainer)
    if hasattr(trainer, "disturbed"):
        raise InputError(f"the trainer {name} has disturbances of its own, and takes no threat")
    if inner := getattr(trainer, "threats", ()):
        agrees = inner == members(threat) and not getattr(trainer, "eps", 0)
    elif isinstance(trainer, Ball):
        agrees = type(threat) is Ball and (trainer.norm, trainer.eps) == (threat.norm, threat.eps)
    elif not (agrees := isinstance(threat, Corruption)):
        raise InputError(f"the trainer {name} has no attack, so it would ignore the threat")
    if not agrees:
        raise InputError(f"the trainer {name} has a budget of its own: give it as the threat alone")


def _trainer(given: Any, threat: Any, smoothing: bool) -> Any:
    """The trainer's table, with the threat in it if it has an attack of its own."""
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
        raise InputError(f"the trainer {name} takes only a norm and eps as the threat")
    return {**own, **table}


def _timed(trainer: Any, given: Any, minutes: Any) -> Any:
    """The trainer's table with the time budget, which then decides how many epochs there are."""
    if minutes is None:
        return trainer
    if not isinstance(trainer, Mapping):
        raise InputError("minutes: give the trainer as a name or a mapping, or set its own minutes")
    if "minutes" not in _options(trainer["name"]):
        raise InputError(f"minutes: the trainer {trainer['name']} takes no time budget")
    if trainer.get("minutes") not in (None, minutes):
        raise InputError("minutes and the trainer's own minutes differ: give one")
    epochs = given.get("epochs") if isinstance(given, Mapping) else None
    epochs = _MOST_TIMED_EPOCHS if epochs is None else epochs
    return {**trainer, "epochs": epochs, "minutes": minutes}


def _options(trainer: str) -> Mapping[str, Any]:
    return getattr(installed().find("trainer", trainer).load(), "model_fields", {})
