"""From an experiment file to a finished run folder."""

import json
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from selfhealing._internal.registry.lookup import installed
from selfhealing._internal.torch.state import seeded
from selfhealing.api.errors import InputError, brief
from selfhealing.api.options import Options, UserPath, parse, relative_to
from selfhealing.harness.core.storage import Workers
from selfhealing.harness.runs.folder import FORMAT, Run, StoredRun, claimed
from selfhealing.harness.runs.gate import Gate
from selfhealing.harness.runs.kinds import Experiment, kind_named
from selfhealing.harness.runs.ledger import REPORT, RESULTS, texts_in
from selfhealing.harness.runs.report import write_report
from selfhealing.harness.runs.source import read_settings


class _LocalPlugins(Options):
    plugins: tuple[UserPath, ...]


def read_experiment(path: Path, overrides: Sequence[str] = (), full: bool = False) -> Experiment:
    return checked_experiment(read_settings(path, overrides, full), path.parent, path.name)


def checked_experiment(settings: Mapping[str, Any], folder: Path, source: str) -> Experiment:
    """The experiment, with its plugins built and its paths counted from `folder`."""
    kind = str(settings.get("kind", "robustness"))
    with relative_to(folder):
        local = parse(_LocalPlugins, {"plugins": settings.get("plugins", ())}, source)
        for file in local.plugins:
            installed().add_file(file)
        return parse(
            kind_named(kind).schema(settings),
            {**settings, "kind": installed().find("kind", kind).ref.name},
            source,
        )


def run_experiment(
    experiment: Experiment,
    folder: Path,
    device: str = "cpu",
    workers: Workers | None = None,
    overwrite: bool = False,
    gate: Gate | None = None,
) -> StoredRun:
    """Run or resume `experiment` in `folder`.

    Everything but the shards is written after the work is done, and results.json last. A folder
    that has one therefore holds one whole run. An earlier run that differs moves to `earlier/`,
    unless it is to be overwritten.
    """
    run, gate = Run(folder, usable_device(device), workers), gate or Gate()
    gate.check(experiment.kind, folder)
    with claimed(run) as ledger:
        ledger.check_inputs(texts_in(experiment.model_dump(mode="json")))
        with seeded(experiment.seed):
            found = kind_named(experiment.kind).run(experiment, run)
        results = {"format": FORMAT, "kind": experiment.kind, **found}
        run.write_json("experiment.json", experiment.model_dump(mode="json"))
        run.write_json("environment.json", _environment(experiment.seed, run.device))
        run.write_json(RESULTS, results | gate.outcome(StoredRun(run.drafts, _as_stored(results))))
        try:
            ledger.replace_with(run.drafts, overwrite)
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror}") from None
        stored = StoredRun.open(folder)
        write_report([stored], folder / REPORT)
    return stored


def _as_stored(results: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(results)))


def usable_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).add(1).cpu().new_zeros(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"the device {name!r} can't be used: {brief(error)}") from None


def _environment(seed: int, device: torch.device) -> dict[str, object]:
    packages = ("selfhealing", "torch", "numpy", "scipy", "scikit-learn")
    return {
        "seed": seed,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "threads": torch.get_num_threads(),
        "machine": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{name: version(name) for name in packages},
    }
