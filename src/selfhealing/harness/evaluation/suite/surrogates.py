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
"""The operations that apply a layer's weights, and so show where the network begins."""
_ROUNDING = {"round", "floor", "ceil", "trunc", "fix"}
_SAWTOOTH = {"frac", "remainder", "fmod", "mod"}
COMPARISONS = {"gt": 1, "ge": 1, "greater": 1, "lt": -1, "le": -1, "less": -1}
"""Each comparison, with the sign of the difference at which it is true."""
_EXPORTS = {"numpy", "array", "tolist", "item"}
"""The operations by which values leave PyTorch."""
_CLIPS = {"clamp", "clip", "hardtanh", "relu6", "hardsigmoid"}
_LEAST_R_SQUARED = 0.2
"""Two tensors are taken to be related if one explains this share of the other's variance."""
_WIDE_STD = 5
"""Inputs that spread more than this saturate a sigmoid, and span many turns of a sine."""


def with_gradient_of(value: Tensor, soft: Tensor) -> Tensor:
    """Return `value`, whose gradient now also flows through `soft`."""
    return value + (soft - soft.detach()).to(value)


def _slope(copy: Tensor, source: Tensor) -> Tensor | None:
    """Return the least-squares slope of `copy` on `source`, if the two are plainly related."""
    if copy.numel() != source.numel() or copy.shape[:1] != source.shape[:1] or copy.numel() < 4:
        return None
    pair = torch.stack(
        [copy.detach().flatten().float(), source.detach().flatten().float().to(copy.device)]
    )
    (copy_variance, covariance), (_, source_variance) = pair.cov()
    related = covariance.square() > _LEAST_R_SQUARED * copy_variance * source_variance
    return (covariance / source_variance).cpu() if related else None


def _std(values: Tensor) -> Tensor:
    return values.detach().float().std(correction=0).clamp(min=1e-12)


class Surrogate(Intercept):
    """A mode for one forward pass."""

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.inputs = inputs
        self.note: Callable[[str], None] = lambda _cause: None
        """It is called with each cause that is worked around, as that happens."""

    def start(self) -> Tensor:
        """Return what the model is called with."""
        return self.inputs

    def live(self, value: Any) -> Any:
        """Return `value` with its gradient, if that was cut and can be restored."""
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
        self._exported: list[Tensor] = []  # tensors that left the graph as integers or arrays

    def live(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.live, value))
        if not isinstance(value, Tensor):
            return value
        value = self._twins.get(value, value)
        if value.requires_grad or not value.is_floating_point():
            return value
        # It may have come back from outside the graph, as a changed copy of what left last.
        sources = [*self._exported[-2:], self.inputs] if self._exported else []
        for source in sources:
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
        name = name.strip("_")
        cuts_graph = not torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            live_args = self.live(tuple(args))
            has_gradient = isinstance(live_args[0], Tensor) and live_args[0].requires_grad
            if has_gradient and name in _EXPORTS:
                self.note("leaves PyTorch")
                self._exported.append(live_args[0])
                return run(live_args[0].detach(), *args[1:])
            if has_gradient and name == "register_hook":
                self.note("rewrites its gradient")
                return run(live_args[0], lambda gradient: gradient)
            if has_gradient and name in ("detach", "data"):
                result, cuts_graph = live_args[0], True
            else:
                result = self._run(name, run, live_args) if has_gradient else run(*live_args)
                result = self._soften(result, live_args)
            if not isinstance(result, Tensor) or result.grad_fn is None:
                return result
            result.grad_fn.register_hook(_zero_non_finite)
            if not cuts_graph:
                return result
            self.note("detaches, runs under no_grad or has a backward of its own")
            detached = result.detach()
            self._twins[detached] = result
            return detached

    def _run(self, name: str, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Run an operation whose first argument has a gradient."""
        soft = self.stand_in(name, args)
        if soft is not None:
            # On a copy: in place, the operation would record a result that is then overwritten.
            copy = args[0].detach().clone()
            result = run(copy, *args[1:])
            stood_in = with_gradient_of(result.detach(), soft)
            return args[0].copy_(stood_in) if result is copy else stood_in
        result = run(*args)
        if name in COMPARISONS:
            gap = (args[0] - args[1]) * COMPARISONS[name]
            self._soft[result] = torch.sigmoid(gap / (0.25 * _std(gap)))
        elif (
            isinstance(result, Tensor)
            and not result.is_floating_point()
            and result.dtype != torch.bool
        ):
            self._exported.append(args[0])
        return result

    def stand_in(self, name: str, args: Sequence[Any]) -> Tensor | None:
        """Return the function of `args` whose gradient replaces the operation's, if any does."""
        values: Tensor = args[0]
        if name in _ROUNDING | _SAWTOOTH | {"floor_divide", "floordiv"}:
            self.note("rounds")
            if "div" in name:
                quotient: Tensor = values / args[1]
                return quotient
            # Rounding passes the gradient on. A sawtooth, which is what rounding removes, has none.
            return values * 1 if name in _ROUNDING else values * 0
        if name in ("sign", "sgn", "heaviside"):
            self.note("takes signs")
            return torch.tanh(values / (0.5 * _std(values)))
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
        if name in ("sigmoid", "tanh", "erf", "softmax") and _std(values) > _WIDE_STD:
            self.note("saturates")
            std = _std(values)
            if name != "softmax":
                return (values / std).tanh()
            axis = args[1] if len(args) > 1 else 1
            return (values / std).softmax(axis) * std
        if name in ("sin", "cos", "tan") and _std(values) > _WIDE_STD:
            self.note("oscillates")
            return values * 0
        if name in ("relu", "threshold", "softshrink", "hardshrink"):
            scale = 0.1 * _std(values)
            smooth = functional.softplus(values / scale) * scale + 0.01 * values
            return smooth if name == "relu" else values * 1
        if name in _CLIPS:
            return values * 1
        return super().stand_in(name, args)


def _zero_non_finite(
    gradients: Sequence[Tensor | None], _outputs: object
) -> tuple[Tensor | None, ...]:
    return tuple(
        None if gradient is None else gradient.nan_to_num(0.0, 0.0, 0.0) for gradient in gradients
    )
