"""Checkpoints of the training loop: safetensors files that are keyed by the work they belong to."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from selfhealing._internal.progress.checkpoints import Checkpoint, active_checkpoints
from selfhealing.api.errors import InputError
from selfhealing.api.scores import placement
from selfhealing.harness.core.identity import digest, package_digest
from selfhealing.harness.core.storage import Record


@contextmanager
def checkpointing(
    place: str | PathLike[str] | None, *inputs: Any, any_start: bool = False
) -> Iterator[None]:
    """Have all training inside the block save after each epoch, and resume from what it saved.

    In a folder, each piece of training has a file of its own, named by a hash of the model, the
    trainer, the data, the random state and `inputs`. The files go when the block ends well. If
    the folder can't be written, training goes on without them.

    With `any_start`, the first values of the weights that are trained don't count, since a
    restarted script draws them afresh. The model's code and its frozen weights still do.

    With `None`, nothing changes: a block around this one still applies.
    """
    if place is None:
        yield
        return
    folder = _CheckpointFolder(Path(place).expanduser(), inputs, any_start)
    if folder.folder.is_file():
        raise InputError(f"checkpoint takes a folder, and {place} is a file")
    token = active_checkpoints.set(folder)
    try:
        yield
    finally:
        active_checkpoints.reset(token)
    with suppress(OSError):
        for path in folder.opened:
            path.unlink(missing_ok=True)


@dataclass
class _CheckpointFolder:
    folder: Path
    inputs: Any
    any_start: bool
    opened: list[Path] = field(default_factory=list)

    def open(self, model: nn.Module, work: Any, start: Any) -> Checkpoint:
        with (
            _without_trained_weights(model)
            if self.any_start
            else nullcontext(start) as start_identity
        ):
            content = (self.inputs, work, model, start_identity)
            key = digest(package_digest(), placement(model)[0].type, content)
        self.opened.append(self.folder / f"{key[:40]}.checkpoint")
        return _CheckpointFile(self.opened[-1])

    def keep(self) -> None:
        self.opened.clear()


@contextmanager
def _without_trained_weights(model: nn.Module) -> Iterator[list[list[int]]]:
    """Empty the weights that training replaces inside the block, and yield their shapes."""
    weights = [(weight, weight.data) for weight in model.parameters() if weight.requires_grad]
    try:
        for weight, values in weights:
            weight.data = values.new_zeros(0)
        yield [list(values.shape) for _, values in weights]
    finally:
        for weight, values in weights:
            weight.data = values


@dataclass
class _CheckpointFile:
    path: Path
    writable: bool = True

    def load(self) -> dict[str, Any] | None:
        try:
            record = Record.read(self.path)
        except InputError:
            return None
        return dict(_unpacked(record.notes["state"], record.tensors))

    def save(self, state: dict[str, Any]) -> None:
        tensors: dict[str, Tensor] = {}
        try:
            if self.writable:
                Record(tensors, {"state": _packed(state, tensors)}).write(self.path)
        except InputError as error:
            self.writable = False
            warnings.warn(f"{error}, so training goes on without checkpoints", stacklevel=1)


def _packed(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return `value` as JSON, with its tensors moved to `tensors`."""
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, Mapping):  # as pairs, since an optimiser's keys are numbers
        return {"pairs": [[name, _packed(item, tensors)] for name, item in value.items()]}
    return [_packed(item, tensors) for item in value] if isinstance(value, list | tuple) else value


def _unpacked(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Undo `_packed`."""
    if isinstance(value, dict) and "tensor" in value:
        return tensors[value["tensor"]]
    if isinstance(value, dict):
        return {name: _unpacked(item, tensors) for name, item in value["pairs"]}
    return [_unpacked(item, tensors) for item in value] if isinstance(value, list) else value
