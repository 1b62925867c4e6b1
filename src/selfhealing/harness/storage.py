"""Files that appear whole or not at all, and a store of finished work keyed by content."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import uuid4

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from selfhealing.api.errors import InputError, brief
from selfhealing.api.progress import track
from selfhealing.harness.digest import digest

PARTIAL = ".partial"


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path`, so that a crash or a full disk leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.{uuid4().hex}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


@dataclass(frozen=True)
class Record:
    """Tensors with JSON notes: what one safetensors file holds."""

    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        tensors = {name: t.detach().cpu().contiguous().clone() for name, t in self.tensors.items()}
        notes = json.dumps(self.notes)
        metadata = {"selfhealing": notes, "checksum": digest(tensors, notes)}
        write_atomically(path, safetensors.torch.save(tensors, metadata))

    @classmethod
    def read(cls, path: Path) -> "Record":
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


@dataclass(frozen=True)
class Store:
    """Finished shards of work. Without a folder, nothing is kept."""

    folder: Path | None = None
    scope: str = ""

    def within(self, *inputs: Any) -> "Store":
        """The store for work that also depends on `inputs`, which are hashed by content."""
        return self if self.folder is None else Store(self.folder, digest(self.scope, inputs))

    def fetch(self, compute: Callable[[], Record], *inputs: Any) -> Record:
        """The shard for `inputs`. It is computed if it is missing or damaged."""
        if self.folder is None:
            return compute()
        path = self.folder / f"{self.within(*inputs).scope[:40]}.safetensors"
        try:
            return Record.read(path)
        except InputError:
            pass
        compute().write(path)
        # Read back, so that a first run and a resumed one go on from the very same values.
        return Record.read(path)

    def fetch_all(self, jobs: Sequence[Job], label: str) -> list[Record]:
        """`fetch` for each (compute, inputs) of `jobs`, in order."""
        return [self.fetch(compute, *inputs) for compute, inputs in track(jobs, label)]
