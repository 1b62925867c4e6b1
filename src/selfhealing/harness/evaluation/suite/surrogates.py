"""Backward passes for models whose own is missing or misleading (Athalye et al., 2018).

Each mode watches torch's operations, so it needs no knowledge of the model's classes. The values
of the forward pass never change; only their gradients do.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from selfhealing._internal.torch.intercept import Intercept

WEIGHTED = {"linear", "addmm", "matmul", "mm", "conv1d", "conv2d", "conv3d", "convolution"}
_ROUNDING = {"round", "floor", "ceil", "trunc", "fix"}
_SAWTOOTH = {"frac", "remainder", "fmod", "mod"}
COMPARISONS = {"gt": 1, "ge": 1, "greater": 1, "lt": -1, "le": -1, "less": -1}
_EXPORTS = {"numpy", "array", "tolist", "item"}
_CLIPS = {"clamp", "clip", "hardtanh", "relu6", "hardsigmoid"}


def with_gradient_of(value: Tensor, soft: Tensor) -> Tensor:
    """`value`, whose gradient now also flows through `soft`."""
    return value + (soft - soft.detach()).to(value)


def _slope(copy: Tensor, source: Tensor) -> Tensor | None:
    """The least-squares slope of `copy` on `source`, if the two are plainly related."""
    if copy.numel() != source.numel() or copy.shape[:1] != source.shape[:1] or copy.numel() < 4:
        return None
    pair = torch.stack(
        [copy.detach().flatten().float(), source.detach().flatten().float().to(copy.device)]
    )
    (own, shared), (_, other) = pair.cov()
    return (shared / other).cpu() if shared.square() > 0.2 * own * other else None


def _width(values: Tensor) -> Tensor:
    return values.detach().float().std(correction=0).clamp(min=1e-12)


class Surrogate(Intercept):
    """A mode for one forward pass."""

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.inputs = inputs
        self.note: Callable[[str], None] = lambda _cause: None
        """Told what was worked around, as it happens."""

    def start(self) -> Tensor:
        """What the model is called with."""
        return self.inputs

    def live(self, value: Any) -> Any:
        """`value` with its gradient."""
        return value

    def handle(self, name: str, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        return run(*args)


class Skip(Surrogate):
    """Treats whatever precedes the network, a purifying loop for one, as the identity."""

    def start(self) -> Tensor:
        return self.inputs.detach().clone()

    def handle(self, name: str, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        if name.strip("_") in WEIGHTED and (slope := _slope(args[0], self.inputs)) is not None:
            soft = slope * self.inputs.reshape(args[0].shape)
            args = (with_gradient_of(args[0], soft), *args[1:])
        return run(*args)


class Repair(Surrogate):
    """Carries gradients across rounding, thresholds, `detach`, `no_grad`, NumPy and NaN.

    Where the model cuts its graph it gets the cut tensor that it expects, and the uncut twin
    takes that tensor's place in later operations.
    """

    def __init__(self, inputs: Tensor) -> None:
        super().__init__(inputs)
        self._twins = WeakIdKeyDictionary()
        self._soft = WeakIdKeyDictionary()  # comparisons' results, as sigmoids
        self._left: list[Tensor] = []  # tensors that left the graph as integers or arrays

    def live(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.live, value))
        if not isinstance(value, Tensor):
            return value
        value = self._twins.get(value, value)
        if value.requires_grad or not value.is_floating_point():
            return value
        for source in (*self._left[-2:], self.inputs) if self._left else ():
            if (slope := _slope(value, source)) is not None:
                return with_gradient_of(value.clone(), slope * source.reshape(value.shape))
        return value

    def handle(self, name: str, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        if (
            not args
            or not isinstance(args[0], Tensor | tuple | list | float | int)
            or isinstance(args[0], bool)
        ):
            return run(*args)
        name, cut = name.strip("_"), not torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            given = self.live(tuple(args))
            flowing = isinstance(given[0], Tensor) and given[0].requires_grad
            if flowing and name in _EXPORTS:
                self.note("leaves PyTorch")
                self._left.append(given[0])
                return run(given[0].detach(), *args[1:])
            if flowing and name == "register_hook":
                self.note("rewrites its gradient")
                return run(given[0], lambda gradient: gradient)
            if flowing and name in ("detach", "data"):
                result, cut = given[0], True
            else:
                result = self._run(name, run, given) if flowing else run(*given)
                result = self._soften(result, given)
            if not isinstance(result, Tensor) or result.grad_fn is None:
                return result
            result.grad_fn.register_hook(_finite)
            if not cut:
                return result
            self.note("detaches, runs under no_grad or has a backward of its own")
            self._twins[loose := result.detach()] = result
            return loose

    def _run(self, name: str, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        """An operation whose first argument has a gradient."""
        soft = self.stand_in(name, args)
        if soft is not None:
            # On a copy: in place, the operation would record a result that is then overwritten.
            result = run(copy := args[0].detach().clone(), *args[1:])
            stood_in = with_gradient_of(result.detach(), soft)
            return args[0].copy_(stood_in) if result is copy else stood_in
        result = run(*args)
        if name in COMPARISONS:
            gap = (args[0] - args[1]) * COMPARISONS[name]
            self._soft[result] = torch.sigmoid(gap / (0.25 * _width(gap)))
        elif (
            isinstance(result, Tensor)
            and not result.is_floating_point()
            and result.dtype != torch.bool
        ):
            self._left.append(args[0])
        return result

    def stand_in(self, name: str, args: Sequence[Any]) -> Tensor | None:
        """The function of `args` whose gradient replaces the operation's, if any does."""
        values: Tensor = args[0]
        if name in _ROUNDING | _SAWTOOTH | {"floor_divide", "floordiv"}:
            self.note("rounds")
            return values / args[1] if "div" in name else values * (name in _ROUNDING)
        if name in ("sign", "sgn", "heaviside"):
            self.note("takes signs")
            return torch.tanh(values / (0.5 * _width(values)))
        return None

    def _soften(self, result: Any, args: Sequence[Any]) -> Any:
        """Give a gradient to a comparison's result when it is turned into numbers."""
        soft = self._soft.get(args[0]) if isinstance(args[0], Tensor) else None
        if soft is None or not isinstance(result, Tensor) or result.requires_grad:
            return result
        if result.shape != soft.shape or not result.is_floating_point():
            return result
        slope = _slope(result, args[0])
        self.note("applies a threshold")
        return result if slope is None else with_gradient_of(result, slope * soft)


class Smooth(Repair):
    """Also widens activations that are dead, saturated or oscillating."""

    def stand_in(self, name: str, args: Sequence[Any]) -> Tensor | None:
        values: Tensor = args[0]
        if name in ("sigmoid", "tanh", "erf", "softmax") and (width := _width(values)) > 5:
            self.note("saturates")
            tame = values / width
            return (
                tame.softmax(args[1] if args[1:] else 1) * width
                if name == "softmax"
                else tame.tanh()
            )
        if name in ("sin", "cos", "tan") and _width(values) > 5:
            self.note("oscillates")
            return values * 0
        if name in ("relu", "threshold", "softshrink", "hardshrink"):
            scale = 0.1 * _width(values)
            smooth = functional.softplus(values / scale) * scale + 0.01 * values
            return smooth if name == "relu" else values * 1
        if name in _CLIPS:
            return values * 1
        return super().stand_in(name, args)


def _finite(gradients: Sequence[Tensor | None], _outputs: object) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else each.nan_to_num(0.0, 0.0, 0.0) for each in gradients)
