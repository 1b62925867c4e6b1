"""Models that aren't torch modules, behind the interface of one."""

from collections.abc import Callable, Sequence
from inspect import isroutine
from os import PathLike, fspath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfhealing._internal.models.prepared import Prepared
from selfhealing._internal.torch.memory import is_out_of_memory
from selfhealing.api.errors import InputError, brief


class Outside(nn.Module):
    """It can be evaluated, but has no states that a controller could reach."""

    described = "a model that isn't torch code"
    black_box = True
    """Whether scores are all that it gives."""
    classes: list[Any] | None = None
    """The class that each of its scores stands for, if it has classes of its own."""
    own_answers = False
    """Whether it may answer with another class than the one that its `twin` scores highest."""
    twin: nn.Module | None
    """The same function in torch, which attacks take their gradients from if it agrees."""

    def __init__(self, twin: nn.Module | None = None) -> None:
        super().__init__()
        self.twin = twin


def outside_of(model: Any) -> Outside | None:
    """`model`, or what it prepares inputs for, if that is no torch code."""
    while isinstance(model, Prepared):
        model = model.unprepared
    return model if isinstance(model, Outside) else None


def described(model: Any) -> str:
    if found := outside_of(model):
        return found.described
    if isinstance(model, str | PathLike):
        return f"the file or name {fspath(model)!r}"
    return "a function" if isroutine(model) else type(model).__name__


def is_black_box(model: Any) -> bool:
    return (found := outside_of(model)) is not None and found.black_box


def twin_of(model: nn.Module) -> nn.Module | None:
    if not isinstance(model, Prepared):
        return model.twin if isinstance(model, Outside) else None
    inner = twin_of(model.unprepared)
    return None if inner is None else Prepared(inner, model.preparation)


def as_array(inputs: Tensor) -> Any:
    return inputs.detach().cpu().numpy()


def as_tensor(output: Any, like: Tensor) -> Tensor:
    """An array, a list or a DataFrame of numbers, on the device of `like`."""
    if not isinstance(output, Tensor):
        values = np.asarray(output)
        if values.dtype.kind not in "biuf" or not values.ndim:
            raise InputError(f"the model must return an array of scores, not {repr(output)[:40]}")
        output = torch.tensor(np.ascontiguousarray(values))
    wide = output.dtype == torch.float64 and not like.is_cpu
    return output.to(like.device, like.dtype if wide else None)  # type: ignore[no-any-return]


def with_lead(scores: Any, answers: Any) -> Any:
    """Return an array of scores in which each row's answer is just ahead, if it wasn't before.

    A tuned threshold, or a tie, may have a model answer with another class than the first best.
    """
    behind = np.flatnonzero(scores.argmax(1) != answers)
    scores = scores.copy()
    scores[behind, answers[behind]] = np.nextafter(scores[behind].max(1), np.inf)
    return scores


def in_batches_of(
    shape: Sequence[int | None], run: Callable[[list[Tensor]], list[Any]], inputs: list[Tensor]
) -> list[Any]:
    """The outputs of a graph whose first input has `shape`, which may fix the batch's size too."""
    own, count = inputs[0].shape[1:], len(inputs[0])
    if shape and (
        len(own) != len(shape[1:])
        or any(a not in (None, b) for a, b in zip(shape[1:], own, strict=True))
    ):
        wanted = ", ".join(str(each or "any") for each in shape[1:])
        raise InputError(f"the file's model takes samples of shape ({wanted}), not {tuple(own)}")
    if shape and (size := shape[0]):
        rows = torch.arange(-(-count // size) * size, device=inputs[0].device) % count
        parts = [run([each[part] for each in inputs]) for part in rows.split(size)]
        return [_joined(each, size, count) for each in zip(*parts, strict=True)]
    return run(inputs)


def _joined(parts: Sequence[Any], size: int, count: int) -> Any:
    """Join one output of several passes. One without a row for each sample is the first's."""
    by_sample = isinstance(parts[0], Tensor) and (size == 1 or parts[0].shape[:1] == (size,))
    return torch.cat(torch.atleast_1d(parts))[:count] if by_sample else parts[0]


class Function(Outside):
    """Any function from a batch to its scores."""

    described = "a function"

    def __init__(self, function: Callable[[Any], Any], *forms: Callable[[Tensor], Any]) -> None:
        """Each of `forms` turns a tensor into a batch. The first that `function` takes is kept."""
        super().__init__()
        self._function, self._forms = (function,), forms
        # It has no weights, so this shows the device that its batches go to.
        self.register_buffer("anchor", torch.zeros(0, dtype=torch.bool))

    def forward(self, inputs: Tensor) -> Any:
        inputs, faults = inputs.detach() if self.black_box else inputs, []
        for form in self._forms:
            try:
                output = self._function[0](form(inputs))
            except Exception as error:  # the user's code can fail in any way
                if len(self._forms) == 1 or is_out_of_memory(error):
                    raise
                faults.append(error)
                continue
            # Only torch's operations on a tensor can carry a gradient.
            self._forms, self.black_box = (
                (form,),
                not isinstance(output, Tensor) or form is as_array,
            )
            several = isinstance(output, tuple | dict)
            return _each(output, inputs) if several else as_tensor(output, inputs)
        message = f"the function fails on inputs of shape {tuple(inputs.shape)}"
        raise InputError(f"{message}: {brief(faults[0])}") from faults[0]


def _each(output: Any, like: Tensor) -> Any:
    if isinstance(output, dict):
        return {name: as_tensor(part, like) for name, part in output.items()}
    return tuple(as_tensor(part, like) for part in output)
