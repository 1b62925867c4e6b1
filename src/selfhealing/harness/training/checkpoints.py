"""Checkpoints of the training loop: safetensors files that are keyed by the work they belong to."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from selfhealing._progress.checkpoints import Checkpoint, Checkpoints, active_checkpoints
from selfhealing.api.errors import InputError
from selfhealing.api.scores import placement
from selfhealing.harness.core.identity import digest, package_digest, settings_digest
from selfhealing.harness.core.storage import Record


@contextmanager
def checkpointing(place: str | PathLike[str] | None, *inputs: Any) -> Iterator[None]:
    """Have all training inside the block save after each epoch, and resume from what it saved.

    In a folder, each piece of training has a file of its own, named by a hash of the model, the
    trainer, the data, the random state and `inputs`. The files go when the block ends well. If
    the folder can't be written, training goes on without them.

    With `None`, nothing changes: a block around this one still applies.
    """
    if place is None:
        yield
        return
    folder = _CheckpointFolder(Path(place).expanduser(), inputs)
    with _activated(folder):
        yield
    with suppress(OSError):
        for path in folder.opened:
            path.unlink(missing_ok=True)


@contextmanager
def checkpoint_file(path: str | PathLike[str]) -> Iterator[None]:
    """As `checkpointing`, for one piece of training and in one file, which stays.

    The model's first weights don't count, since a restarted script draws them afresh. A file that
    belongs to other work is refused.
    """
    with _activated(_NamedFile(Path(path).expanduser())):
        yield


@contextmanager
def _activated(checkpoints: Checkpoints) -> Iterator[None]:
    token = active_checkpoints.set(checkpoints)
    try:
        yield
    finally:
        active_checkpoints.reset(token)


@dataclass
class _CheckpointFolder:
    folder: Path
    inputs: Any
    opened: list[Path] = field(default_factory=list)

    def open(self, model: nn.Module, work: Any, start: Any) -> Checkpoint:
        content = (self.inputs, work, model, start)
        key = digest(package_digest(), placement(model)[0].type, content)
        self.opened.append(self.folder / f"{key[:40]}.checkpoint")
        return _CheckpointFile(self.opened[-1], key, required=False)


@dataclass
class _NamedFile:
    path: Path

    def open(self, model: nn.Module, work: Any, start: Any) -> Checkpoint:
        shapes = {name: list(each.shape) for name, each in model.state_dict().items()}
        return _CheckpointFile(self.path, settings_digest(shapes, work), required=True)


@dataclass
class _CheckpointFile:
    path: Path
    key: str
    required: bool
    """Whether a file that can't be used is an error, or else merely goes unused."""
    writable: bool = True

    def load(self) -> dict[str, Any] | None:
        try:
            record = Record.read(self.path)
        except InputError:
            if self.required and self.path.exists():
                raise
            return None
        if record.notes.get("key") != self.key:
            raise InputError(
                f"{self.path} is from other data, settings or seed, or from another version: "
                "delete it, or name another checkpoint"
            )
        return dict(_unpacked(record.notes["state"], record.tensors))

    def save(self, state: dict[str, Any]) -> None:
        tensors: dict[str, Tensor] = {}
        try:
            if self.writable:
                notes = {"key": self.key, "state": _packed(state, tensors)}
                Record(tensors, notes).write(self.path)
        except InputError as error:
            if self.required:
                raise
            self.writable = False
            warnings.warn(f"{error}, so training goes on without checkpoints", stacklevel=1)


def _packed(value: Any, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON, with its tensors moved to `tensors`."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value
        return {"tensor": name}
    if isinstance(value, Mapping):  # as pairs, since an optimiser's keys are numbers
        return {"pairs": [[name, _packed(each, tensors)] for name, each in value.items()]}
    return [_packed(each, tensors) for each in value] if isinstance(value, list | tuple) else value


def _unpacked(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, dict) and "tensor" in value:
        return tensors[value["tensor"]]
    if isinstance(value, dict):
        return {name: _unpacked(each, tensors) for name, each in value["pairs"]}
    return [_unpacked(each, tensors) for each in value] if isinstance(value, list) else value
