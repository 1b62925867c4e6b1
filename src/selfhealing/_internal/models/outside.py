"""Models that aren't torch modules, behind the interface of one."""

from collections.abc import Callable, Sequence
from inspect import isroutine
from os import PathLike, fspath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfhealing._internal.models.prepared import Prepared, full_batches
from selfhealing._internal.torch.memory import is_out_of_memory
from selfhealing.api.errors import InputError, brief


class Outside(nn.Module):
    """A model that can be evaluated, but has no states that a controller could reach."""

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
    """Return `model`, or the model that it prepares inputs for, if that is no torch code."""
    while isinstance(model, Prepared):
        model = model.unprepared
    return model if isinstance(model, Outside) else None


def described(model: Any) -> str:
    """Return a few words that name the model in a message."""
    if outside := outside_of(model):
        return outside.described
    if isinstance(model, str | PathLike):
        return f"the file or name {fspath(model)!r}"
    return "a function" if isroutine(model) else type(model).__name__


def is_black_box(model: Any) -> bool:
    outside = outside_of(model)
    return outside is not None and outside.black_box


def twin_of(model: nn.Module) -> nn.Module | None:
    """Return the torch version of a model that is no torch code, with the same preparation."""
    if not isinstance(model, Prepared):
        return model.twin if isinstance(model, Outside) else None
    inner = twin_of(model.unprepared)
    return None if inner is None else Prepared(inner, model.preparation)


def as_array(inputs: Tensor) -> Any:
    return inputs.detach().cpu().numpy()


def as_tensor(output: Any, like: Tensor) -> Tensor:
    """Convert an array, a list or a DataFrame of numbers to a tensor on the device of `like`."""
    if not isinstance(output, Tensor):
        values = np.asarray(output)
        if values.dtype.kind not in "biuf" or not values.ndim:
            raise InputError(f"the model must return an array of scores, not {repr(output)[:40]}")
        output = torch.tensor(np.ascontiguousarray(values))
    must_narrow = output.dtype == torch.float64 and not like.is_cpu
    return output.to(like.device, like.dtype if must_narrow else None)  # type: ignore[no-any-return]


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
    """Run a graph whose first input has `shape`, which may fix the batch's size too."""
    if not shape:
        return run(inputs)
    batch_size, *wanted_shape = shape
    sample_shape, count = inputs[0].shape[1:], len(inputs[0])
    fits = len(sample_shape) == len(wanted_shape) and all(
        wanted in (None, size) for wanted, size in zip(wanted_shape, sample_shape, strict=True)
    )
    if not fits:
        sizes = ", ".join(str(size or "any") for size in wanted_shape)
        raise InputError(
            f"the file's model takes samples of shape ({sizes}), not {tuple(sample_shape)}"
        )
    if not batch_size:
        return run(inputs)
    batches = full_batches(count, batch_size, inputs[0].device)
    passes = [run([tensor[rows] for tensor in inputs]) for rows in batches]
    return [_joined(parts, batch_size, count) for parts in zip(*passes, strict=True)]


def _joined(parts: Sequence[Any], size: int, count: int) -> Any:
    """Join one output of several passes. One without a row for each sample is the first's."""
    by_sample = isinstance(parts[0], Tensor) and (size == 1 or parts[0].shape[:1] == (size,))
    return torch.cat(torch.atleast_1d(parts))[:count] if by_sample else parts[0]


class Function(Outside):
    """Any function from a batch to its scores."""

    described = "a function"

    def __init__(self, function: Callable[[Any], Any], *forms: Callable[[Tensor], Any]) -> None:
        """Wrap `function`. Each of `forms` turns a tensor into a batch of some type.

        The first form that `function` takes is kept.
        """
        super().__init__()
        self._function, self._forms = (function,), forms
        # It has no weights, so this shows the device that its batches go to.
        self.register_buffer("anchor", torch.zeros(0, dtype=torch.bool))

    def forward(self, inputs: Tensor) -> Any:
        if self.black_box:
            inputs = inputs.detach()
        faults = []
        for form in self._forms:
            try:
                output = self._function[0](form(inputs))
            except Exception as error:  # the user's code can fail in any way
                if len(self._forms) == 1 or is_out_of_memory(error):
                    raise
                faults.append(error)
                continue
            self._forms = (form,)
            # Only torch's operations on a tensor can carry a gradient.
            self.black_box = not isinstance(output, Tensor) or form is as_array
            several = isinstance(output, tuple | dict)
            return _as_tensors(output, inputs) if several else as_tensor(output, inputs)
        message = f"the function fails on inputs of shape {tuple(inputs.shape)}"
        raise InputError(f"{message}: {brief(faults[0])}") from faults[0]


def _as_tensors(output: Any, like: Tensor) -> Any:
    if isinstance(output, dict):
        return {name: as_tensor(part, like) for name, part in output.items()}
    return tuple(as_tensor(part, like) for part in output)
