"""The list of a run's own files. Only those are ever moved, replaced or removed."""

import filecmp
import json
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from selfhealing.api.errors import InputError
from selfhealing.harness.core.storage import write_atomically

MARK, RESULTS, REPORT = ".selfhealing-run", "results.json", "report.html"
EARLIER, GATE = "earlier", "gate"
_DEFINING = (RESULTS, "experiment.json", "samples.jsonl")
"""Two runs are the same if these files are."""
_UNLISTED = (
    *(*_DEFINING, REPORT, "environment.json", "history.json", "healed.pt2"),
    *(f"{name}.safetensors" for name in ("model", "examples", "curves", "hardest")),
    *(f"{name}/*.safetensors" for name in ("controllers", "models", "settings/*", "settings/*/*")),
)
"""What runs wrote before they kept a list. Such files are set aside, and never removed."""


def texts_in(value: Any) -> Iterator[str]:
    """Every string in a JSON value."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)
    elif isinstance(value, str):
        yield value


def _stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]


def _measured(folder: Path) -> Any:
    """The results without the gate's outcome: another bound makes no other run."""
    return {**json.loads((folder / RESULTS).read_bytes()), GATE: None}


@dataclass
class Ledger:
    folder: Path
    files: dict[str, list[int] | None]
    """Each file's size and time as it was written, or None for the page, which is written last."""

    @classmethod
    def of(cls, folder: Path) -> "Ledger":
        files: dict[str, Any]
        try:
            files = dict(json.loads((folder / MARK).read_bytes())["files"])
        except (OSError, ValueError, KeyError, TypeError):
            names = [p.relative_to(folder).as_posix() for n in _UNLISTED for p in folder.glob(n)]
            with suppress(OSError, ValueError, KeyError, TypeError):
                rows = json.loads((folder / RESULTS).read_bytes())["rows"]
                names += [row["adversarial"] for row in rows if "adversarial" in row]
            files = {name: [] for name in names}
        root = folder.resolve()
        inside = (n for n in files if root in (root / n).parent.joinpath("_").resolve().parents)
        return cls(folder, {name: files[name] for name in inside if (folder / name).is_file()})

    def save(self) -> None:
        write_atomically(self.folder / MARK, json.dumps({"files": self.files}))

    def add(self, name: str) -> None:
        self.files[name] = _stamp(self.folder / name)
        self.save()

    def check_inputs(self, named: Iterable[str]) -> None:
        """Refuse a run that reads a file which its own results would displace."""
        own = {str((self.folder / name).resolve()) for name in self.files}
        for text in named:
            if Path(text).suffix and "\0" not in text and os.path.realpath(text) in own:
                raise InputError(
                    f"{text} is this run's input and a result in its --out: choose another"
                )

    def replace_with(self, drafts: Path, overwrite: bool) -> None:
        """Make the files in `drafts` the folder's run. A run that differs from it is set aside."""
        new = {p.relative_to(drafts).as_posix(): p for p in drafts.rglob("*") if p.is_file()}
        for name in (*new, REPORT):
            if name not in self.files and (self.folder / name).exists():
                raise InputError(f"{self.folder / name} isn't a run's file: move it, and run again")
        aside = self.folder / f"{MARK}.earlier"
        if aside.exists() or not (overwrite or self._same_as(drafts)):
            self._set_aside(aside)
        for name in sorted(self.files, key=lambda each: each != RESULTS):
            (self.folder / name).unlink(missing_ok=True)
            for parent in list(Path(name).parents)[:-1]:
                with suppress(OSError):  # it holds other files
                    (self.folder / parent).rmdir()
        self.files = {name: _stamp(path) for name, path in new.items()}
        self.files[REPORT] = None
        self.save()
        for name in sorted(new, key=lambda each: each == RESULTS):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            new[name].replace(self.folder / name)
        shutil.rmtree(drafts)

    def _same_as(self, drafts: Path) -> bool:
        if any(each not in (None, _stamp(self.folder / name)) for name, each in self.files.items()):
            return False
        if any(not (drafts / name).exists() for name in self.files.keys() - {REPORT}):
            return False
        if RESULTS in self.files and _measured(drafts) != _measured(self.folder):
            return False
        compared = (name for name in _DEFINING if name in self.files and name != RESULTS)
        return all(filecmp.cmp(drafts / name, self.folder / name, False) for name in compared)

    def _set_aside(self, aside: Path) -> None:
        """Move the files to a run folder of their own. After a kill, the next call goes on."""
        for name in sorted(self.files, key=lambda each: each != RESULTS):
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).replace(aside / name)
        (self.folder / EARLIER).mkdir(exist_ok=True)
        places = (self.folder / EARLIER / str(number) for number in count(1))
        kept = aside.rename(next(each for each in places if not each.exists()))
        warnings.warn(f"the folder's earlier run is kept in {kept}", stacklevel=1)
