"""The run folder: claiming it, filling it, and reading it back.

`--out` must be a new folder, an empty one or an earlier run's, and only one run can use it at a
time. A run lists its files in `.selfhealing-run`, and touches no others. If the folder holds a run
with other results, that moves whole to `earlier/1`, `earlier/2` and so on, or with `--overwrite` is
removed.

- `results.json`: `format` (1), `kind` and `rows`. It is written after the other results, so a
  folder that has it holds a whole run.
- `samples.jsonl`: One line for each sample in each row. `id` is the sample's place in the data set,
  and `fingerprint` a hash of its input.
- `report.html`: One page, which runs no script and makes no network request.
- `experiment.json`, `environment.json`: Every setting with its default filled in, and the versions,
  seed and number of threads.
- `model.safetensors`, `controllers/`: The weights that the run trained, and the files for
  `sh.load`. A sweep has them under `settings/N/`.
- `adversarial/row-N.npz`: With `--save-adversarial`: the worst input found for each sample of row
  N, as `x`, with `y` and `id`. It can be given as `data`. Texts go to a `.jsonl` file.
- `earlier/N/`: The runs that the folder held before. `report` and `export` take them.
- `shards/`: Finished pieces of work. Delete them to free space.

A robustness row has `defence`, `threat`, `clean`, `oblivious`, `robust`, `overhead`, `by_class`,
`verdict` and `diagnostics`, and `checked`, a sentence on which attacks the surviving samples met.

`report`, `audit` and `export` never write over a file that isn't theirs. An earlier page of theirs
is kept under a number, such as `report.1.html`. `--overwrite` lifts both rules. The run folder
needs about 0.6 MB for each 224-pixel picture in each row, and twice that with `--save-adversarial`.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from filelock import FileLock, Timeout

from selfhealing.api.errors import InputError
from selfhealing.harness.core.identity import package_digest
from selfhealing.harness.core.paths import short_paths
from selfhealing.harness.core.storage import PARTIAL, Record, Store, Workers, write_atomically
from selfhealing.harness.runs.ledger import MARK, RESULTS, Ledger

FORMAT = 1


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

    @property
    def drafts(self) -> Path:
        """Where results gather, so that the folder's last run stays whole until this one is."""
        return self.folder / f"{MARK}.drafts"

    def output(self, name: str) -> Path:
        """Where to write the file that will be `name` in the finished folder."""
        (self.drafts / name).parent.mkdir(parents=True, exist_ok=True)
        return self.drafts / name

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
    label: str = ""
    """Its name beside other runs, where its folder's doesn't tell it from them."""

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

    @classmethod
    def open_all(cls, folders: Sequence[Path]) -> list["StoredRun"]:
        labels = short_paths([folder.resolve().as_posix() for folder in folders], whole=True)
        return [replace(cls.open(f), label=label) for f, label in zip(folders, labels, strict=True)]

    @property
    def name(self) -> str:
        return self.label or self.folder.resolve().name

    def samples(self) -> pd.DataFrame:
        """samples.jsonl. pandas' own reader would turn a name such as "007" into a number."""
        path = self.folder / "samples.jsonl"
        try:
            with path.open("rb") as lines:
                return pd.DataFrame([json.loads(line) for line in lines if line.strip()])
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot read {path}: {error}") from None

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
def claimed(run: Run) -> Iterator[Ledger]:
    """Hold the folder for one run. It must be new, empty, or an earlier run's."""
    folder = run.folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / MARK).exists() and any(folder.iterdir()):
            raise InputError(f"{folder} holds files that aren't a run's: choose another --out")
        (folder / MARK).touch()
        held = FileLock(folder / f"{MARK}.lock", timeout=0).acquire()
    except Timeout:
        raise InputError(f"another run is using {folder}") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    with held:
        shutil.rmtree(run.drafts, ignore_errors=True)
        for leftover in folder.rglob(f".*.{'[0-9a-f]' * 32}{PARTIAL}"):
            leftover.unlink()
        (ledger := Ledger.of(folder)).save()
        yield ledger
