"""Threat models: a norm ball cut by the data's bounds, or a random corruption."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import Annotated, Any, Literal, Protocol, runtime_checkable

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Options

ORDERS = {"linf": inf, "l2": 2, "l1": 1}
Bounds = tuple[float, float] | None


def _spelling(name: Any) -> Any:
    plain = str(name).lower().replace("_", "").replace("-", "").replace("∞", "inf")
    return next((norm for norm in ORDERS if plain in (norm, norm[1:])), name)


Norm = Annotated[Literal["linf", "l2", "l1"], BeforeValidator(_spelling)]


class Ball(Options):
    """The attacker may move an input by up to `eps` in `norm`."""

    norm: Norm = "linf"
    eps: Number = Field(ge=0)
    """The budget, in the data's own units."""

    def check(self, bounds: Bounds) -> None:
        """Refuse a Linf budget wider than the data, which is nearly always a slip of units."""
        if bounds and self.norm == "linf" and self.eps > bounds[1] - bounds[0]:
            raise InputError(
                f"eps={self.eps:g} is more than the whole range {bounds[0]:g} to {bounds[1]:g}: "
                f"did you mean {self.eps:g}/255?"
            )

    def around(self, inputs: Tensor, bounds: Bounds) -> "Region":
        return Region(inputs, self.norm, inputs.new_full((len(inputs),), self.eps), bounds)


@runtime_checkable
class Corruption(Protocol):
    """A change to inputs that doesn't depend on the model."""

    def apply(self, inputs: Tensor, bounds: Bounds) -> Tensor:
        """The corrupted batch. The caller seeds torch's generator, and clips to the bounds."""


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """One value per sample, shaped to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


@dataclass(frozen=True)
class Region:
    """For each sample, the points within `radius` of `centre` that are also within `bounds`."""

    centre: Tensor
    norm: str
    radius: Tensor
    bounds: Bounds

    def __len__(self) -> int:
        return len(self.centre)

    def __getitem__(self, rows: Tensor | slice) -> "Region":
        return replace(self, centre=self.centre[rows], radius=self.radius[rows])

    def size(self, vectors: Tensor, dual: bool = False) -> Tensor:
        """Each sample's norm, or its dual norm."""
        flat = vectors.reshape(len(vectors), self.centre.shape[1:].numel())
        if self.norm == "l2":
            return flat.square().sum(1).sqrt()
        return flat.abs().amax(1) if (self.norm == "linf") != dual else flat.abs().sum(1)

    def distance(self, points: Tensor) -> Tensor:
        return self.size(points - self.centre)

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        """The least and the most that each value may change by."""
        radius = per_sample(self.radius, self.centre)
        low, high = self.bounds or (-inf, inf)
        return (
            (low - self.centre).clamp_(max=0).maximum(-radius),
            (high - self.centre).clamp_(min=0).minimum(radius),
        )

    def project(self, points: Tensor) -> Tensor:
        """The nearest points of the region, in the Euclidean sense."""
        change = points - self.centre
        if self.norm == "l2":
            change = self._stretched(change, most=1.0, rounds=4)
        elif self.norm == "l1":
            change = self._shrunk(change)
        return self.centre + change.clamp(*self.box)

    def furthest(self, direction: Tensor) -> Tensor:
        """The points that lie furthest along `direction`: the optimum of a linear model."""
        room = self._room(direction)
        if self.norm == "l2":
            unit = direction / per_sample(self.size(direction, dual=True), direction).clamp(
                min=1e-30
            )
            return self.centre + self._stretched(unit, most=inf, rounds=16).clamp(*self.box)
        if self.norm == "l1":  # spend the budget on the steepest values first
            order = direction.abs().flatten(1).argsort(1, descending=True)
            ranked = room.flatten(1).gather(1, order)
            left = (self.radius[:, None] - ranked.cumsum(1) + ranked).clamp(min=0)
            room = torch.zeros_like(ranked).scatter(1, order, ranked.minimum(left))
        return self.centre + direction.sign() * room.reshape(direction.shape)

    def random(self) -> Tensor:
        """Random points: uniform for Linf, and a random direction at full radius otherwise."""
        radius = per_sample(self.radius, self.centre)
        if self.norm == "linf":
            return self.project(self.centre + radius * (2 * torch.rand_like(self.centre) - 1))
        noise = torch.randn_like(self.centre)
        return self.project(self.centre + radius * noise / per_sample(self.size(noise), noise))

    def uniform(self) -> Tensor:
        """Points drawn uniformly from the ball, then clipped to the bounds."""
        if self.norm == "linf":
            return self.random()
        noise = torch.randn_like(self.centre)
        if self.norm == "l1":
            noise = noise.sign() * torch.empty_like(noise).exponential_()
        length = self.radius * torch.rand_like(self.radius) ** (1 / self.centre[0].numel())
        return self.centre + (noise * per_sample(length / self.size(noise), noise)).clamp(*self.box)

    def _room(self, direction: Tensor) -> Tensor:
        return (direction.sign() * per_sample(self.radius, direction)).clamp(*self.box).abs()

    def _stretched(self, change: Tensor, most: float, rounds: int) -> Tensor:
        """t·change, for the largest t ≤ `most` at which it has L2 norm `radius` once clipped.

        The squared norm is concave and piecewise linear in t², so Newton's steps from 0 stay
        inside the ball, and reach its edge once they know which values are clipped.
        """
        wanted, room = change.flatten(1).square(), self._room(change).flatten(1).square()
        wanted = wanted * room.sign()
        budget, square = self.radius.square(), torch.zeros_like(self.radius)
        for _ in range(rounds):
            gap = room - wanted * square[:, None]
            used = (room - gap.clamp(min=0)).sum(1)
            slope = (wanted * gap.sign().clamp_(min=0)).sum(1)
            rise = torch.where(slope > 0, (budget - used) / slope, 0)
            square = (square + rise).clamp(0, min(most, 1e15) ** 2)
        return change * per_sample(square.sqrt(), change)

    def _shrunk(self, change: Tensor) -> Tensor:
        """Soft thresholding by the least amount that fits the L1 ball, found by bisection."""
        wanted, room = change.abs().flatten(1), self._room(change).flatten(1)

        def kept(threshold: Tensor) -> Tensor:
            return (wanted - threshold[:, None]).clamp_(min=0).minimum(room)

        low = torch.zeros_like(self.radius)
        high = wanted.amax(1) * (kept(low).sum(1) > self.radius)
        for _ in range(20):
            middle = (low + high) / 2
            over = kept(middle).sum(1) > self.radius
            low, high = torch.where(over, middle, low), torch.where(over, high, middle)
        return change.sign() * kept(high).reshape(change.shape)
