"""The sentences above a run's table, which say what was measured."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from selfhealing._internal.registry.lookup import describe
from selfhealing.harness.core.paths import short_paths
from selfhealing.harness.robustness.subject import Subject


def heading(experiment: Any, subject: Subject) -> dict[str, str]:
    """The model, the data and the attacks of one setting."""
    model = _named(describe("model", experiment.model))
    if subject.loaded.train:
        trainer = describe("trainer", experiment.trainer)["name"] if experiment.trainer else "erm"
        model += f", trained here by {trainer}"
    first = subject.test.take(slice(1))[0]
    size = f" of shape {'×'.join(map(str, first.shape[1:]))}" if isinstance(first, Tensor) else ""
    size = " of different sizes" if subject.test.is_ragged else size
    data = f"{_named(describe('dataset', experiment.data))}, {len(subject.test):,} samples{size}"
    return {"Model": model, "Data": data, "Attacks": subject.loaded.attacks}


def applicable(about: Mapping[str, Any], rows: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return a run's headings, without that of the attacks if no row's threat has an attacker."""
    attacked = any(row["threat"] and not row["corrupted"] for row in rows)
    return {key: each for key, each in about.items() if attacked or key != "Attacks"}


def _named(table: Mapping[str, Any]) -> str:
    if isinstance(table.get("model"), Mapping):
        return _named(table["model"])
    name = str(table.get("factory") or table.get("id") or table.get("path") or table["name"])
    if "factory" not in table and (path := Path(name)).is_absolute():
        near = path.is_relative_to(Path.cwd()) and path != Path.cwd()
        name = path.relative_to(Path.cwd()).as_posix() if near else "/".join(path.parts[1:][-2:])
    name, weights = short_paths([name])[0], table.get("weights")
    return f"{name} with {Path(weights).name}" if weights else name
