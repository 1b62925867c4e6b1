"""Files that appear whole or not at all, and a store of finished work keyed by content."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, Protocol
from uuid import uuid4

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from selfhealing._internal.progress.display import track
from selfhealing.api.errors import InputError, brief
from selfhealing.harness.core.identity import digest

PARTIAL = ".partial"
"""The suffix of a file that is still being written."""


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Replace `path`, so that a crash or a full disk leaves the old file or the new one."""
    draft = path.with_name(f".{path.name}.{uuid4().hex}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def write_result(path: Path, content: bytes, ours: bool, overwrite: bool = False) -> None:
    """Write a page, a table or an export, and lose nothing unless told to `overwrite`.

    If another file is there and is `ours`, it is kept under a number. Anyone else's is refused.
    """
    if path.is_file() and not overwrite:
        try:
            if path.stat().st_size == len(content) and path.read_bytes() == content:
                return
            if not ours:
                raise InputError(f"{path} exists and isn't ours: name another file, or overwrite")
            names = (path.with_suffix(f".{number}{path.suffix}") for number in count(1))
            earlier = path.rename(next(name for name in names if not name.exists()))
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        warnings.warn(f"the earlier {path.name} is kept as {earlier}", stacklevel=1)
    write_atomically(path, content)


def starts_with_mark(path: Path, mark: str) -> bool:
    """Return whether `mark` is near the start of the file, as it is in those that we write."""
    with suppress(OSError), path.open("rb") as file:
        return mark.encode() in file.read(400)
    return False


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, without that prefix."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


@dataclass(frozen=True)
class Record:
    """Tensors with JSON notes: what one safetensors file holds."""

    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        tensors = {
            name: tensor.detach().cpu().contiguous().clone()
            for name, tensor in self.tensors.items()
        }
        notes = json.dumps(self.notes)
        metadata = {"selfhealing": notes, "checksum": digest(tensors, notes)}
        write_atomically(path, safetensors.torch.save(tensors, metadata))

    def save(self, path: str | os.PathLike[str], note: str) -> None:
        """Write where a user asks. Only an earlier file of this kind, with `note`, is replaced."""
        file, replaceable = Path(path).expanduser(), False
        with suppress(InputError):
            has_content = file.is_file() and file.stat().st_size > 0
            replaceable = not has_content or note in self.read(file).notes
        if not replaceable:
            raise InputError(f"{path} exists and holds something else: name another file")
        self.write(file)

    @classmethod
    def read(cls, path: Path) -> "Record":
        """Read a file that we wrote, and check its checksum."""
        try:
            with safe_open(path, framework="pt") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {path} as a safetensors file: {brief(error)}") from None
        if "selfhealing" not in metadata:
            raise InputError(f"{path} was not written by selfhealing")
        if metadata.get("checksum") != digest(tensors, metadata["selfhealing"]):
            raise InputError(f"{path} is damaged: its checksum doesn't match its content")
        return cls(tensors, json.loads(metadata["selfhealing"]))


Job = tuple[Callable[[], Record], Sequence[Any]]
"""Self-contained work, and everything that its result depends on."""

Finished = tuple[Record, Callable[[], Record]]
"""A shard, and the way to get it again, so that a stored one needn't stay in memory."""


class Workers(Protocol):
    """Other processes that compute shards."""

    @property
    def count(self) -> int: ...

    def start(self, compute: Callable[[], Record], path: Path) -> None:
        """Begin computing the shard that belongs at `path`."""

    def wait(self, path: Path) -> None:
        """Return once that shard, if it was started, is written."""


@dataclass(frozen=True)
class Store:
    """Finished shards of work. Without a folder, nothing is kept."""

    folder: Path | None = None
    scope: str = ""
    workers: Workers | None = None

    def within(self, *inputs: Any) -> "Store":
        """Return the store for work that also depends on `inputs`, which are hashed by content."""
        return self if self.folder is None else replace(self, scope=digest(self.scope, inputs))

    def fetch(self, compute: Callable[[], Record], *inputs: Any) -> Record:
        """Return the shard for `inputs`, computed in this process if it is missing or damaged."""
        return _read_or_compute(compute, self._path(inputs))

    def start_all(self, jobs: Sequence[Job], label: str) -> Callable[[], Iterator[Finished]]:
        """Hand the missing shards to the workers, if any.

        Return a function that collects all the shards in order.
        """
        placed = [(compute, self._path(inputs)) for compute, inputs in jobs]
        for compute, path in placed:
            if self.workers and path and not path.exists():
                self.workers.start(compute, path)

        def collect() -> Iterator[Finished]:
            for compute, path in track(placed, label):
                if self.workers and path:
                    self.workers.wait(path)
                read = partial(_read_or_compute, compute, path)
                read_again = read if path else cache(read)
                yield read_again(), read_again

        return collect

    def fetch_all(self, jobs: Sequence[Job], label: str) -> list[Record]:
        return [record for record, _ in self.start_all(jobs, label)()]

    def _path(self, inputs: Sequence[Any]) -> Path | None:
        if self.folder is None:
            return None
        return self.folder / f"{self.within(*inputs).scope[:40]}.safetensors"


def _read_or_compute(compute: Callable[[], Record], path: Path | None) -> Record:
    if path is None:
        return compute()
    with suppress(InputError):
        return Record.read(path)
    compute().write(path)
    # Read back, so that a first run and a resumed one go on from the very same values.
    return Record.read(path)
