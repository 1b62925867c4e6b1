"""Threat models: what an attacker may do to an input, or a corruption that ignores the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Protocol, runtime_checkable

import numpy as np
import torch
from pydantic import PlainSerializer, PlainValidator, TypeAdapter, model_validator
from torch import Tensor

from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.layout import OnImages
from selfhealing.api.norms import NORMS, Sparse
from selfhealing.api.options import Number
from selfhealing.api.region import Edges, Norm, Region, WeightedRegion, clipped, per_sample

__all__ = [
    "Ball",
    "Bounds",
    "CorruptedSet",
    "Corruption",
    "Limits",
    "MadeFromTest",
    "Norm",
    "Precomputed",
    "Region",
    "SelfDescribing",
    "Threat",
    "per_sample",
]

_NUMBER: TypeAdapter[float] = TypeAdapter(Number, config={"allow_inf_nan": False})


def _parse_limits(limits: Any) -> Any:
    """Return a number as it is, and an array as nested tuples."""
    limits = limits.tolist() if hasattr(limits, "tolist") else limits
    if not isinstance(limits, list | tuple):
        return _NUMBER.validate_python(limits)
    rows = tuple(map(_parse_limits, limits))
    if len({np.shape(row) if isinstance(row, tuple) else () for row in rows}) != 1:
        raise ValueError("an array must have rows of one length, and can't be empty")
    return rows


Limits = Annotated[Any, PlainValidator(_parse_limits)]
"""A number, or an array that broadcasts over one sample. An array is kept as nested tuples."""

Bounds = tuple[Any, Any] | None
"""The least and the most that a valid value may be, each as `Limits`, or None for no limit."""


def over_sample(limits: Any, inputs: Tensor, what: str) -> Tensor:
    """Broadcast `limits` to the shape of one sample of `inputs`."""
    values, shape = torch.as_tensor(limits, dtype=inputs.dtype).to(inputs), tuple(inputs.shape[1:])
    try:
        return values.expand(1, *shape)[0]
    except RuntimeError:
        message = (
            f"{what} has shape {tuple(values.shape)}, which doesn't broadcast over a sample's "
            f"{shape}"
        )
        if values.shape == shape[:1]:
            per_channel = (len(values), *[1] * (len(shape) - 1))
            message += f": for a value per channel, give shape {per_channel}"
        raise InputError(message) from None


def edges(bounds: Bounds, inputs: Tensor) -> Edges | None:
    """Return `bounds` in a form that `inputs.clamp` takes."""
    if bounds is None or all(isinstance(bound, int | float) for bound in bounds):
        return bounds
    return over_sample(bounds[0], inputs, "bounds"), over_sample(bounds[1], inputs, "bounds")


@runtime_checkable
class Threat(Protocol):
    """What an attacker may do to a tensor."""

    def around(self, inputs: Tensor, bounds: Bounds) -> Region:
        """Return the points that each input may become. Raise `InputError` if it doesn't apply."""


@runtime_checkable
class Corruption(Protocol):
    """A change to inputs that doesn't depend on the model."""

    def apply(self, inputs: Tensor, bounds: Bounds) -> Tensor:
        """Return the corrupted batch. The caller seeds torch's generator and clips the result."""


def corrupt(corruption: Corruption, inputs: Tensor, bounds: Bounds) -> Tensor:
    """Apply `corruption` to `inputs`, and clip the result to the bounds."""
    limits = edges(bounds, inputs)
    return clipped(corruption.apply(inputs, limits), limits)


@dataclass(frozen=True)
class CorruptedSet:
    """A copy of a test set under one corruption, at one severity."""

    corruption: str
    severity: int
    samples: Samples
    counted: bool = True
    """Whether it is part of the mean."""
    classes: tuple[str, ...] = ()
    """The name of each label, where the labels aren't the model's own class numbers."""


@runtime_checkable
class Precomputed(Protocol):
    """A threat whose inputs are fixed copies of a test set, so that nothing is searched."""

    def sets(self, test: Samples, seed: int) -> Sequence[CorruptedSet]:
        """Return copies of the same samples, in the same order. They may be made from `test`."""


@runtime_checkable
class MadeFromTest(Protocol):
    """A `Precomputed` threat that says whether its copies are of the test samples themselves."""

    @property
    def from_test(self) -> bool:
        """Whether each copy's rows are those of the test set."""


@runtime_checkable
class SelfDescribing(Protocol):
    """A threat or a corruption that says how results show it, in place of its name and options."""

    @property
    def settings(self) -> dict[str, Any]:
        """JSON values that tell it from other threats. A `label` among them is its title."""


def _parse_norm(name: Any) -> Norm:
    """Return the norm that `name` spells, such as `Linf`, `l_2` or `1`."""
    plain = str(name).lower().replace("_", "").replace("-", "").replace("∞", "inf")
    for norm in NORMS:
        if plain in (norm, norm[1:]):
            return norm
    raise unknown("norm", name, map(str, NORMS))


class Ball(OnImages):
    """The attacker may move an input by up to `eps` in `norm`."""

    norm: Annotated[Any, PlainValidator(_parse_norm), PlainSerializer(str)] = _parse_norm("linf")
    """`linf`, `l2`, `l1` or `l0`."""
    eps: Limits
    """The budget, in the data's own units. An array gives each value its own: ‖δ / eps‖ ≤ 1."""

    @model_validator(mode="after")
    def _check_budget(self) -> "Ball":
        if np.min(self.eps) < 0:
            raise ValueError(f"eps: a budget must be 0 or more, not {np.min(self.eps):g}")
        if isinstance(self.norm, Sparse) and (np.ndim(self.eps) or self.eps % 1):
            raise ValueError("eps: under l0 it counts the values that change: give a whole number")
        if self.channels and not isinstance(self.norm, Sparse):
            raise ValueError(f"channels: {self.norm} treats all values alike, so leave it out")
        return self

    def check(self, bounds: Bounds) -> None:
        """Refuse a Linf budget wider than the data, which is nearly always a slip of units."""
        if isinstance(self.norm, Sparse):
            needs_bounds(bounds, self.norm)
        elif bounds and self.norm.order == np.inf:
            low, _ = _extremes(bounds[0])
            _, high = _extremes(bounds[1])
            _, most = _extremes(self.eps)
            if most > high - low:
                raise InputError(
                    f"eps={most:g} is more than the whole range {low:g} to {high:g}: "
                    f"did you mean {most:g}/255?"
                )

    def around(self, inputs: Tensor, bounds: Bounds) -> Region:
        self.check(bounds)
        limits, ones = edges(bounds, inputs), inputs.new_ones(len(inputs))
        if isinstance(self.norm, Sparse):
            return Region(inputs, self.norm.along(self.axis(inputs)), self.eps * ones, limits)
        if not isinstance(self.eps, Sequence):
            return Region(inputs, self.norm, self.eps * ones, limits)
        return WeightedRegion(inputs, self.norm, ones, limits, over_sample(self.eps, inputs, "eps"))


def needs_bounds(bounds: Bounds, what: str) -> None:
    """Refuse a threat that has no limit of its own on a value, if there are no bounds."""
    if bounds is None:
        raise InputError(f"{what} lets a value become anything within the bounds: give bounds")


def _extremes(limits: Any) -> tuple[float, float]:
    least, most = torch.as_tensor(limits, dtype=torch.float64, device="cpu").aminmax()
    return float(least), float(most)
