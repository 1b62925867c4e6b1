"""Nested training state in one safetensors file, and the identity of the run it belongs to."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from pydantic import BaseModel
from torch import Tensor, nn, optim

from selfhealing.api.errors import InputError
from selfhealing.api.requirements import Task
from selfhealing.harness.digest import digest
from selfhealing.harness.storage import Record


def identity(trainer: BaseModel, model: nn.Module, task: Task) -> str:
    """All but the first weights, which a restarted script draws afresh and a resume replaces."""
    shapes = {name: list(each.shape) for name, each in model.state_dict().items()}
    data = (task.train.samples, task.train.groups, task.train.labelled, task.bounds)
    return digest(_described(trainer), _described(task.loss), shapes, data)


def _described(value: Any, depth: int = 0) -> Any:
    """Functions by their code, and by the numbers that they capture."""
    if depth > 24 or isinstance(value, nn.Module):
        return type(value).__name__
    deeper = partial(_described, depth=depth + 1)
    if isinstance(value, BaseModel):
        return [type(value).__name__, deeper(dict(value))]
    if isinstance(value, Mapping):
        return {str(key): deeper(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [deeper(each) for each in value]
    if isinstance(value, bool | int | float | str | Tensor | None):
        return value
    return deeper(_parts(value))


def _parts(value: Any) -> Any:
    if isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        held = [*named, *(cell.cell_contents for cell in value.__closure__ or ())]
        numbers = [each for each in held if isinstance(each, int | float | str)]
        return [value.__code__, value.__defaults__, numbers]
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_consts, value.co_names]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, optim.Optimizer):
        return [type(value).__name__, value.defaults]
    return getattr(value, "__qualname__", type(value).__qualname__)


def save(path: Path, key: str, state: Any) -> None:
    tensors: dict[str, Tensor] = {}

    def packed(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name := str(len(tensors))] = value
            return {"tensor": name}
        if isinstance(value, Mapping):  # as pairs, since an optimiser's keys are numbers
            return {"pairs": [[name, packed(each)] for name, each in value.items()]}
        return [packed(each) for each in value] if isinstance(value, list | tuple) else value

    notes = {"key": key, "state": packed(state)}
    Record(tensors, notes).write(path)


def load(path: Path, key: str) -> Any:
    record = Record.read(path)
    if record.notes.get("key") != key:
        raise InputError(
            f"{path} is from other data, settings or seed: delete it, or name another checkpoint"
        )

    def unpacked(value: Any) -> Any:
        if isinstance(value, dict) and "tensor" in value:
            return record.tensors[value["tensor"]]
        if isinstance(value, dict):
            return {name: unpacked(each) for name, each in value["pairs"]}
        return [unpacked(each) for each in value] if isinstance(value, list) else value

    return unpacked(record.notes["state"])
