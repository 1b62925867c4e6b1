"""A finished run's healed model, rebuilt from its folder to be exported."""

from pathlib import Path
from typing import Any, cast

import torch

from selfhealing.api.errors import InputError, unknown
from selfhealing.api.table import RawTableSource
from selfhealing.harness.evaluation.breakdown import judged
from selfhealing.harness.healing.files import load
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import healer_of
from selfhealing.harness.robustness.experiment import Defence, Robustness, modality_of
from selfhealing.harness.robustness.outputs import Setting, hurt
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.runner import checked_experiment

_EXAMPLES = 5
"""As many as an export is checked on."""


def healed_of_run(
    folder: Path, defence: str | None = None, setting: int | None = None
) -> tuple[str, Healed, Any]:
    """The defence's name, the model under it, and a batch of its inputs."""
    run = StoredRun.open(folder)
    if run.results["kind"] != "robustness":
        raise InputError(f"{folder} is a {run.results['kind']} run, which heals no model")
    stored = run.json("experiment.json")
    experiment = checked_experiment(stored, folder, "experiment.json")
    assert isinstance(experiment, Robustness)
    chosen = _setting(list(Setting.each(experiment)), setting)
    named = _defence(chosen, run, defence)
    unattacked = chosen.experiment.model_copy(update={"attacks": None})
    # Up to 0.2.0, which lacked this key, a table was encoded for every model.
    if isinstance(unattacked.data, RawTableSource) and "encode" not in stored["data"]:
        encoded = cast(Any, unattacked.data).model_copy(update={"encode": True})
        unattacked = unattacked.model_copy(update={"data": encoded})
    loaded = modality_of(unattacked.data).load_experiment(unattacked, torch.device("cpu"), {})
    model, healer = loaded.model, healer_of(loaded.modality)
    args, example = healer.arguments(model, loaded.data.test.take(slice(_EXAMPLES))[0])
    if (folder / (weights := chosen.folder + "model.safetensors")).exists():
        model.load_state_dict(run.record(weights).tensors)
    return named.title, load(folder / chosen.folder / named.file, model), example or args[0]


def _setting(settings: list[Setting], number: int | None) -> Setting:
    if number is None and len(settings) == 1:
        return settings[0]
    if number is not None and 0 <= number < len(settings):
        return settings[number]
    labels = (each.keys.get("setting", "the only one") for each in settings)
    listed = "; ".join(f"{index} for {label}" for index, label in enumerate(labels))
    raise InputError(f"choose the sweep's setting with --setting: {listed}")


def _defence(setting: Setting, run: StoredRun, name: str | None) -> Defence:
    """Without a name, the most robust over the run's threats, of those that hurt under none."""
    every = setting.experiment.defences
    defences = {each.title: each for each in every if isinstance(each, Defence)}
    if name not in defences and any(each.title == name for each in every):
        raise InputError(f"{name} is a defence plugin or a saved one, not healed by this run")
    if not defences:
        raise InputError(f"{run.folder} has no defences that heal, so there is no model to export")
    if name is not None and name not in defences:
        raise unknown("defence", name, defences)
    rows = [row for row in run.results["rows"] if row.get("setting") == setting.keys.get("setting")]

    def robust(title: str) -> float:
        return float(sum(judged(row)["value"] for row in rows if row["defence"] == title))

    harmful = {row["defence"] for row in rows if hurt(row)}
    if name is None and harmful >= defences.keys():
        raise InputError(
            f"{max(defences, key=robust)} is significantly worse than no defence: to export it "
            "all the same, name it with --defence"
        )
    return defences[name or max((each for each in defences if each not in harmful), key=robust)]
