"""A finished run's healed model, rebuilt from its folder to be exported."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from selfhealing._torch.state import seeded
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.table import TableSource
from selfhealing.harness.healing.files import load
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.inputs.published import matched
from selfhealing.harness.kinds.robustness.experiment import Named, Robustness, Swept, TextRobustness
from selfhealing.harness.kinds.robustness.outputs import Setting, hurt
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.runner import checked_experiment
from selfhealing.harness.training.cache import prepared_model

_EXAMPLES = 5
"""As many as an export is checked on."""


def healed_of_run(
    folder: Path, defence: str | None = None, setting: int | None = None
) -> tuple[str, Healed, Any]:
    """The defence's name, the model under it, and a batch of its inputs."""
    run = StoredRun.open(folder)
    if run.results["kind"] != "robustness":
        raise InputError(f"{folder} is a {run.results['kind']} run, which heals no model")
    experiment = checked_experiment(run.json("experiment.json"), folder, "experiment.json")
    assert isinstance(experiment, Swept)
    chosen = _setting(list(Setting.each(experiment)), setting)
    named = _defence(chosen, run, defence)
    model, example = _model(chosen.experiment)
    if (folder / (weights := chosen.folder + "model.safetensors")).exists():
        model.load_state_dict(run.record(weights).tensors)
    return named.title, load(folder / chosen.folder / named.file, model), example


def _setting(settings: list[Setting], number: int | None) -> Setting:
    if number is None and len(settings) == 1:
        return settings[0]
    if number is not None and 0 <= number < len(settings):
        return settings[number]
    labels = (each.keys.get("setting", "the only one") for each in settings)
    listed = "; ".join(f"{index} for {label}" for index, label in enumerate(labels))
    raise InputError(f"choose the sweep's setting with --setting: {listed}")


def _defence(setting: Setting, run: StoredRun, name: str | None) -> Named:
    """Without a name, the most robust over the run's threats, of those that hurt under none."""
    defences = {each.title: each for each in setting.experiment.defences}
    if not defences:
        raise InputError(f"{run.folder} has no defences, so there is no healed model to export")
    if name is not None and name not in defences:
        raise unknown("defence", name, defences)
    rows = [row for row in run.results["rows"] if row.get("setting") == setting.keys.get("setting")]

    def robust(title: str) -> float:
        return float(sum(row["robust"]["value"] for row in rows if row["defence"] == title))

    harmful = {row["defence"] for row in rows if hurt(row)}
    if name is None and harmful >= defences.keys():
        raise InputError(
            f"{max(defences, key=robust)} is significantly worse than no defence: to export it "
            "all the same, name it with --defence"
        )
    return defences[name or max((each for each in defences if each not in harmful), key=robust)]


def _model(experiment: Swept) -> tuple[nn.Module, Any]:
    if isinstance(experiment, TextRobustness):
        texts = experiment.data.texts()
        with seeded(experiment.seed):
            reader = experiment.model.reader(texts.classes, experiment.trainer is not None)
        return reader.model.eval(), reader.collate(reader.encode(texts.test.texts[:_EXAMPLES]))
    assert isinstance(experiment, Robustness)
    source = experiment.data
    data = source.table().splits() if isinstance(source, TableSource) else source.load()
    model = prepared_model(experiment.model, None, data, experiment.seed, torch.device("cpu"))
    training = experiment.trainer is not None or not experiment.model.trained
    return model, matched(data, model, training=training).test.take(slice(_EXAMPLES))[0]
