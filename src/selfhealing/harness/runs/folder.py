"""The run folder: claiming it, filling it, and reading it back."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from filelock import FileLock, Timeout

from selfhealing.api.errors import InputError
from selfhealing.harness.core.identity import package_digest
from selfhealing.harness.core.storage import PARTIAL, Record, Store, Workers, write_atomically

FORMAT = 1
RESULTS = "results.json"
_MARK = ".selfhealing-run"


@dataclass(frozen=True)
class Run:
    """Where a run in progress works and writes."""

    folder: Path
    device: torch.device
    workers: Workers | None = None

    @property
    def store(self) -> Store:
        """Finished shards, which make running again a resume."""
        return Store(self.folder / "shards", workers=self.workers).within(
            package_digest(), self.device.type
        )

    def output(self, name: str) -> Path:
        """Where to write `name`. Ask only once the work is done: it retires the old results."""
        for stale in (RESULTS, "report.html"):
            (self.folder / stale).unlink(missing_ok=True)
        return self.folder / name

    def write_json(self, name: str, value: Any) -> None:
        write_atomically(self.output(name), json.dumps(value, indent=1, allow_nan=False) + "\n")

    def write_samples(self, table: pd.DataFrame) -> None:
        lines = table.to_json(orient="records", lines=True, double_precision=15)
        write_atomically(self.output("samples.jsonl"), lines)


@dataclass(frozen=True)
class StoredRun:
    """A finished run."""

    folder: Path
    results: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "StoredRun":
        if not (folder / RESULTS).is_file():
            raise InputError(f"{folder} holds no finished run: it has no {RESULTS}")
        results = _read_json(folder / RESULTS)
        if not isinstance(results, dict) or not {"format", "kind", "rows"} <= results.keys():
            raise InputError(f"{folder / RESULTS} was not written by selfhealing")
        if results["format"] != FORMAT:
            raise InputError(f"{folder} has format {results['format']}: upgrade selfhealing")
        return cls(folder, results)

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    def json(self, name: str) -> Any:
        return _read_json(self.folder / name)

    def record(self, name: str) -> Record:
        return Record.read(self.folder / name)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold `folder` for one run. It must be new, empty, or an earlier run's."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / _MARK).exists() and any(folder.iterdir()):
            raise InputError(f"{folder} holds files that aren't a run's: choose another --out")
        (folder / _MARK).touch()
        held = FileLock(folder / f"{_MARK}.lock", timeout=0).acquire()
    except Timeout:
        raise InputError(f"another run is using {folder}") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    with held:
        for leftover in folder.rglob(f".*{PARTIAL}"):
            leftover.unlink()
        yield
