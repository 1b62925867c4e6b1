"""A user's module as a plain function from inputs to class scores."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from selfhealing.api.errors import InputError, brief
from selfhealing.api.prepared import Prepared
from selfhealing.api.scores import class_scores, placement, score_tensor
from selfhealing.harness.guard import own_random_stream

_ROUNDING = 0.01
"""Enough for probabilities in half precision."""
_FAR_FACTORS = (-1000.0, -10.0, 10.0, 1000.0)


def run_checked(model: nn.Module, inputs: Tensor) -> Any:
    """The model's output on a copy of `inputs`, or one line on why they don't fit it."""
    try:
        with own_random_stream(inputs.device):
            return model(inputs.to(placement(model)[1] or inputs.dtype, copy=True))
    except (InputError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        shape = tuple(inputs.shape)
        raise InputError(f"the model fails on inputs of shape {shape}: {brief(error)}") from error


class Intercept(TorchFunctionMode):
    """Routes every torch operation inside the block through `handle`."""

    def handle(self, name: str, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Return the result of the operation `name`, which `run(*args)` computes."""
        raise NotImplementedError

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":  # a property, such as `data`
            name = getattr(getattr(func, "__self__", None), "__name__", name)
        name = name.partition(".")[0]  # an ATen overload, such as `relu.default`
        return self.handle(name, lambda *given: func(*given, **(kwargs or {})), args)


class _Probabilities(Intercept):
    """Collects what sigmoids and softmaxes return."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Tensor] = []

    def handle(self, name: str, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        result = run(*args)
        if name in ("sigmoid", "sigmoid_", "expit", "special_expit", "softmax"):
            self.seen.append(result)
        return result


def gives_probabilities(model: nn.Module, inputs: Tensor) -> bool:
    """Whether the scores are a single probability, or a distribution over the classes."""
    with _Probabilities() as squashed:
        scores = score_tensor(run_checked(model, inputs)).reshape(len(inputs), -1)
    if not _from_0_to_1(scores):
        return False
    if scores.shape[1] > 1:
        return bool(((scores.float().sum(1) - 1).abs() < _ROUNDING).all()) and (
            bool(squashed.seen) or _script_ends_squashed(model)
        )
    last = [
        each.reshape(len(inputs), -1)
        for each in squashed.seen[-1:]
        if each.ndim and len(each) == len(inputs)
    ]
    if any((each == scores).all(0).any() for each in last):
        return True
    # The last step can't be seen, but no input takes a probability outside 0 to 1.
    far = [scores]
    for factor in _FAR_FACTORS:
        with suppress(InputError):  # the model may insist on its inputs' range
            far.append(score_tensor(run_checked(model, inputs * factor)).reshape(-1, 1))
    seen = torch.cat(far).nan_to_num(0.5)
    saturates = bool(seen.min() < _ROUNDING and seen.max() > 1 - _ROUNDING)
    narrow = any(each.shape[1] <= 2 for each in last)
    return _from_0_to_1(seen) and (saturates or narrow or _script_ends_squashed(model))


def _from_0_to_1(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())


def _script_ends_squashed(model: nn.Module) -> bool:
    """Whether TorchScript in `model` has a sigmoid or softmax after its last weighted layer."""
    model = model.unprepared if isinstance(model, Prepared) else model
    if not isinstance(model, torch.jit.ScriptModule):
        return any(map(_script_ends_squashed, model.children()))
    graph = str(getattr(model, "inlined_graph", ""))
    steps = re.findall(r"aten::(sigmoid|softmax|linear|addmm|matmul|conv\dd|_convolution)", graph)
    return steps[-1:] in (["sigmoid"], ["softmax"])


@dataclass(frozen=True)
class Scorer:
    """Calls `model` on a copy of its input, since a model may work in place."""

    model: nn.Module
    classes: int
    dtype: torch.dtype
    threshold: float = 0.0
    """For a head with one output: 0 if it is a logit, 0.5 if it is a probability."""

    @classmethod
    def probe(cls, model: nn.Module, inputs: Tensor) -> "Scorer":
        """Learn the form of the model's output from a few inputs."""
        inputs = inputs[:4] if len(inputs) > 1 else torch.cat([inputs, inputs])
        output = run_checked(model, inputs)
        scores, raw = class_scores(output), score_tensor(output)
        dtype = placement(model)[1] or inputs.dtype
        if len(scores) != len(inputs):
            raise InputError(
                f"the model gave {len(scores)} rows of scores for {len(inputs)} inputs"
            )
        if raw.numel() > len(inputs):
            return cls(model, scores.shape[1], dtype)
        if not raw.is_floating_point():
            raise InputError("the model must return class scores, not predicted labels")
        return cls(model, 2, dtype, 0.5 if gives_probabilities(model, inputs) else 0.0)

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.through(self.model, inputs)

    def through(self, run: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
        """The scores from `run`, which stands in for the model."""
        if len(inputs) == 1:  # a model that ends in `squeeze()` would drop its batch axis
            return self.through(run, torch.cat([inputs, inputs]))[:1]
        with own_random_stream(inputs.device):
            return class_scores(run(inputs.to(self.dtype, copy=True)), self.threshold)
