"""A monitor's file. It holds moments, evidence and any repair, and no sample or code.

The latest inputs aren't stored, nor are the directions in which they moved, which show too much of
the last few. A resumed monitor has both again after some dozens of samples.
"""

from dataclasses import asdict, dataclass
from math import inf
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.monitoring.clean import Clean
from selfhealing._internal.monitoring.diagnosis import Diagnosis
from selfhealing._internal.monitoring.observer import Observer
from selfhealing._internal.monitoring.profile import Profile
from selfhealing._internal.registry.lookup import build, describe
from selfhealing.api.cause import CleanInputs
from selfhealing.api.errors import InputError
from selfhealing.harness.core.identity import weights_digest
from selfhealing.harness.core.stats import Share
from selfhealing.harness.core.storage import Record, under
from selfhealing.harness.healing import files as controllers
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.monitoring.accuracy import Estimator
from selfhealing.harness.monitoring.calibration import Calibration
from selfhealing.harness.monitoring.repair import FIRST_TRY, AutoRepair, OwnCause
from selfhealing.harness.monitoring.status import Event, Point
from selfhealing.harness.monitoring.stream import Stream

FORMAT, NOTE = 1, "monitor"
_COUNTS = ("seen", "since", "served_since", "mix_had_changed", "right", "labelled", "point_spacing")


@dataclass(frozen=True)
class State:
    stream: Stream
    options: dict[str, Any]
    repair: AutoRepair
    diagnosis: Diagnosis | None
    """Of the present shift."""


def to_record(state: State, model: nn.Module) -> Record:
    stream, calibration = state.stream, state.stream.calibration
    clean, estimator = calibration.clean, calibration.estimator
    parts = {
        "profile": clean.profile,
        "input_profile": clean.input_profile,
        "inputs": clean.inputs,
        "mix": calibration.mix,
    }
    tensors = {
        f"{name}.{key}": value
        for name, part in parts.items()
        for key, value in (vars(part) if part else {}).items()
        if isinstance(value, Tensor)
    }
    tensors["answers"] = stream.answers[: stream.seen].clone()
    alarms = {}
    for name, alarm in (("damage", stream.damage), ("mix", stream.mix)):
        if alarm is not None:
            wealth, starts = alarm.detector.wealth.tolist(), alarm.detector.starts.tolist()
            alarms[name] = [alarm.is_on, alarm.evidence, wealth, starts]
    found, healed = state.diagnosis, state.repair.healed
    is_users_own = found is not None and isinstance(found.cause, OwnCause)
    about: dict[str, Any] = {
        "options": state.options,
        "weights": weights_digest(model),
        "observer": [clean.observer.classifies, clean.observer.probabilities],
        "groups": clean.groups,
        "names": clean.inputs and clean.inputs.names,
        "by_name": calibration.by_name,
        "estimator": estimator and asdict(estimator),
        "counts": {name: getattr(stream, name) for name in _COUNTS},
        "alarms": alarms,
        "events": [asdict(event) for event in stream.events],
        "timeline": [asdict(point) for point in stream.timeline],
        "estimate": stream.estimate and [stream.estimate[0], asdict(stream.estimate[1])],
        "by_inverse": stream.by_inverse and asdict(stream.by_inverse),
        "diagnosis": found and [found.description, found.fault, found.has_gaps],
    }
    if found is not None and found.cause is not None and not is_users_own:
        about["cause"] = describe("cause", found.cause)
    if healed is not None and controllers.why_not_loadable(healed) is None:  # else it is refitted
        repair = controllers.to_record(healed)
        about["repair"] = {"notes": repair.notes, "wraps": healed.model is model}
        about["repair"]["is_final"] = state.repair.next_try == inf
        tensors |= {f"repair.{name}": tensor for name, tensor in repair.tensors.items()}
    sites = [asdict(site) for site in clean.observer.sites]
    return Record(tensors, {"format": FORMAT, NOTE: about, "sites": sites})


def read(path: Path, model: nn.Module) -> State:
    record = Record.read(path)
    if NOTE not in record.notes:
        raise InputError(f"{path} holds no monitor")
    if record.notes["format"] != FORMAT:
        raise InputError(f"{path} has format {record.notes['format']}: upgrade selfhealing")
    about, options = record.notes[NOTE], record.notes[NOTE]["options"]
    if weights_digest(model) != about["weights"]:
        raise InputError(f"{path} was made for a different model: the weights differ")
    stream = Stream(_calibration(record), options["run_length"], options["spacing"])
    vars(stream).update({name: about["counts"][name] for name in _COUNTS})
    stream.answers[: len(record.tensors["answers"])] = record.tensors["answers"]
    for name, alarm in (("damage", stream.damage), ("mix", stream.mix)):
        if alarm is not None:
            detector = alarm.detector
            alarm.is_on, alarm.evidence, *bettors = about["alarms"][name]
            detector.wealth, detector.starts = map(torch.tensor, bettors)
    stream.events.extend(Event(**event) for event in about["events"])
    for point in about["timeline"]:
        accuracy = point["accuracy"] and Share(**point["accuracy"])
        stream.timeline.append(Point(point["position"], point["evidence"], accuracy))
    stream.by_inverse = about["by_inverse"] and Share(**about["by_inverse"])
    if about["estimate"]:
        stream.estimate = about["estimate"][0], Share(**about["estimate"][1])
    repair, found = AutoRepair(stream.since, None, stream.watched_in_period() + FIRST_TRY), None
    if stored := about.get("repair"):
        plain = model if stored["wraps"] or not isinstance(model, Healed) else model.model
        own = Record(under("repair.", record.tensors), stored["notes"])
        stream.is_repaired, repair.next_try = True, inf if stored["is_final"] else repair.next_try
        repair.healed = controllers.from_record(own, plain)
    if about["diagnosis"]:
        description, fault, has_gaps = about["diagnosis"]
        cause = build("cause", about["cause"]) if "cause" in about else None
        found = Diagnosis(description, cause, fault, has_gaps)
    return State(stream, options, repair, found)


def _calibration(record: Record) -> Calibration:
    about = record.notes[NOTE]
    profile, input_profile, mix = (
        Profile(**tensors) if (tensors := under(f"{name}.", record.tensors)) else None
        for name in ("profile", "input_profile", "mix")
    )
    assert profile is not None
    observer = Observer(controllers.stored_sites(record.notes), *about["observer"])
    inputs = about["names"] and CleanInputs(about["names"], **under("inputs.", record.tensors))
    groups = [(name, size) for name, size in about["groups"]]
    estimator = about["estimator"] and Estimator(**about["estimator"])
    clean = Clean(observer, profile, groups, input_profile, inputs)
    return Calibration(clean, mix, estimator, about["by_name"])
