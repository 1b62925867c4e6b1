"""The inputs that an attacker may choose from, and the norms that give them their shape."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import ClassVar

import torch
from torch import Tensor

Edges = tuple[float, float] | tuple[Tensor, Tensor]
"""The least and the most that a value may be: numbers, or tensors that broadcast over a sample."""


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Reshape one value per sample to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def clipped(points: Tensor, bounds: Edges | None) -> Tensor:
    return points if bounds is None else points.clamp(*bounds)


class Norm(str):
    """A measure of a change's size. It is equal to its name, so `region.norm == "l2"` works.

    A subclass defines `size`, `project`, `furthest`, `direction` and `sample`. Its class
    attributes tell the built-in attacks how to search its balls.
    """

    order: ClassVar[float | None] = None
    """The p of an Lp norm."""
    attack: ClassVar[str] = "cascade"
    """The gradient attack that the default suite uses. It must take the option `effort`."""
    longest_step: ClassVar[float] = 2
    """The best first step of a decaying schedule, in radii."""
    slowness: ClassVar[int] = 1
    """How many times more steps than under Linf a run needs to converge."""
    momentum: ClassVar[float] = 0
    """The weight of earlier gradients, which helps where a step keeps only their signs."""
    widening: ClassVar[float] = 0
    """Long runs start in a ball this many radii wider, where the right values are easier found."""
    patch_share: ClassVar[float] = 1 / 4
    """The area of a random search's patch, as a share of its area under Linf."""

    def size(self, vectors: Tensor) -> Tensor:
        """Return each sample's norm."""
        raise NotImplementedError

    def dual_size(self, vectors: Tensor) -> Tensor:
        """Return each sample's dual norm, which minimum-norm attacks need."""
        raise NotImplementedError

    def project(self, region: "Region", points: Tensor) -> Tensor:
        """Return the nearest points of `region`, in the Euclidean sense."""
        raise NotImplementedError

    def furthest(self, region: "Region", direction: Tensor) -> Tensor:
        """Return the points of `region` that lie furthest along `direction`."""
        raise NotImplementedError

    def direction(self, region: "Region", points: Tensor, gradient: Tensor) -> Tensor:
        """Return the step up `gradient` for a step size of 1, which is about one radius long."""
        raise NotImplementedError

    def sample(self, region: "Region") -> Tensor:
        """Draw points uniformly from the ball, and clip them to the bounds."""
        raise NotImplementedError

    def start(self, region: "Region") -> Tensor:
        """Draw random points to start a search from."""
        return self.sample(region)

    def ascend(self, region: "Region", points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Return the points after one step of projected gradient ascent."""
        step = self.direction(region, points, gradient)
        return self.project(region, points.add(step, alpha=size))

    def reach(self, radius: Tensor) -> Tensor:
        """Return the most that any one value may change by."""
        return radius

    def mutate(self, region: "Region", points: Tensor, patch: Tensor, area: float) -> Tensor:
        """Return a random search's next try: `points` plus `patch`, a square of random signs."""
        patch_norm = (
            region.radius * (0.15 + 0.5 * area**0.5) * (0.3 + torch.rand_like(region.radius))
        )
        change = points - region.centre + patch * per_sample(patch_norm / self.size(patch), patch)
        to_radius = region.radius / self.size(change).clamp(min=1e-30)
        return region.centre + (change * per_sample(to_radius, change)).clamp(*region.box)

    def longest(self, region: "Region") -> Tensor:
        """Return an upper bound on the L2 length of a change in `region`, for certificates."""
        low, high = region.box
        return torch.maximum(-low, high).flatten(1).square().sum(1).sqrt()


@dataclass(frozen=True)
class Region:
    """For each sample, the points within `radius` of `centre` that are also within `bounds`."""

    centre: Tensor
    norm: Norm
    radius: Tensor
    bounds: Edges | None

    @property
    def attack(self) -> str:
        """The gradient attack that the default suite uses. It must take the option `effort`."""
        return self.norm.attack

    @property
    def category_groups(self) -> tuple[slice, ...]:
        """In a table's row: the features of each categorical column that may change."""
        return ()

    def __len__(self) -> int:
        return len(self.centre)

    def __getitem__(self, rows: Tensor | slice) -> "Region":
        return replace(self, centre=self.centre[rows], radius=self.radius[rows])

    def resized(self, factor: float) -> "Region":
        """Return the same region with `factor` times the budget."""
        return replace(self, radius=self.radius * factor)

    def size(self, vectors: Tensor, dual: bool = False) -> Tensor:
        """Return each sample's norm, or its dual norm."""
        return self.norm.dual_size(vectors) if dual else self.norm.size(vectors)

    def distance(self, points: Tensor) -> Tensor:
        return self.size(points - self.centre)

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        """The least and the most that each value may change by."""
        low, high = self.bounds or (-inf, inf)
        return (
            (low - self.centre).clamp_(max=0).maximum(-self._reach),
            (high - self.centre).clamp_(min=0).minimum(self._reach),
        )

    @cached_property
    def corners(self) -> tuple[Tensor, Tensor]:
        """The least and the most that each value may become."""
        # Not the centre plus `box`, whose rounding could stop just short of a bound such as 0.
        low, high = self.bounds or (-inf, inf)
        return (
            (self.centre - self._reach).clamp_(min=low).minimum(self.centre),
            (self.centre + self._reach).clamp_(max=high).maximum(self.centre),
        )

    @property
    def _reach(self) -> Tensor:
        """The most that each value may change by, if there were no bounds."""
        return per_sample(self.norm.reach(self.radius), self.centre)

    def room(self, direction: Tensor) -> Tensor:
        """Return how far each value may move the way that `direction` points."""
        low, high = self.box
        sign = direction.sign()
        return torch.maximum(sign * high, sign * low).nan_to_num_(0, inf)

    def project(self, points: Tensor) -> Tensor:
        """Return the nearest points of the region, in the Euclidean sense."""
        return self.norm.project(self, points)

    def furthest(self, direction: Tensor) -> Tensor:
        """Return the points that lie furthest along `direction`: a linear model's optimum."""
        return self.norm.furthest(self, direction)

    def direction(self, points: Tensor, gradient: Tensor) -> Tensor:
        """Return the step up `gradient` for a step size of 1, which is about one radius long."""
        return self.norm.direction(self, points, gradient)

    def ascend(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Return the points after one step of projected gradient ascent, of `size` radii."""
        return self.norm.ascend(self, points, gradient, size)

    def random(self) -> Tensor:
        """Draw points: uniform for Linf, and in a random direction at full radius otherwise."""
        return self.norm.start(self)

    def uniform(self) -> Tensor:
        """Draw points uniformly from the ball, and clip them to the bounds."""
        return self.norm.sample(self)

    def mutate(self, points: Tensor, patch: Tensor, area: float) -> Tensor:
        """Return a random search's next try, from a square `patch` that covers the share `area`."""
        return self.norm.mutate(self, points, patch, area)

    def longest(self) -> Tensor:
        """Return an upper bound on the L2 length of each sample's change."""
        return self.norm.longest(self)


@dataclass(frozen=True)
class WeightedRegion(Region):
    """A region in which each value has a budget of its own: ‖change / weights‖ ≤ radius.

    It is an ordinary region in units of those budgets, and all its work is done there.
    """

    weights: Tensor
    """Shaped like one sample. A weight of 0 fixes a value."""

    @cached_property
    def _units(self) -> Tensor:
        return self.weights.where(self.weights > 0, 1)

    @cached_property
    def _plain(self) -> Region:
        """The region of changes, in units of each value's budget."""
        low, high = (
            ((edge - self.centre) / self._units).where(self.weights > 0, 0)
            for edge in self.bounds or (-inf, inf)
        )
        return Region(torch.zeros_like(self.centre), self.norm, self.radius, (low, high))

    @property
    def _reach(self) -> Tensor:
        return (super()._reach * self.weights).where(self.weights > 0, 0)

    def _in_units(self, points: Tensor) -> Tensor:
        return (points - self.centre) / self._units

    def _restored(self, change: Tensor) -> Tensor:
        """Return the points that a change in units of the budgets leads to."""
        return self.centre + change * self.weights

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        return self._plain.box[0] * self.weights, self._plain.box[1] * self.weights

    def size(self, vectors: Tensor, dual: bool = False) -> Tensor:
        weights = self.weights.cpu() if vectors.is_cpu else self.weights
        scaled = vectors * weights if dual else (vectors / weights).where(weights > 0, 0)
        return self._plain.size(scaled, dual)

    def project(self, points: Tensor) -> Tensor:
        change = self._in_units(points)
        projected = self._plain.project(change)
        # A value that needn't move stays exactly as it is, without the rounding of the units.
        return points.where(projected == change, self._restored(projected))

    def furthest(self, direction: Tensor) -> Tensor:
        return self._restored(self._plain.furthest(direction * self.weights))

    def direction(self, points: Tensor, gradient: Tensor) -> Tensor:
        return self.weights * self._plain.direction(self._in_units(points), gradient * self.weights)

    def ascend(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        moved = self._plain.ascend(self._in_units(points), gradient * self.weights, size)
        return self._restored(moved)

    def random(self) -> Tensor:
        return self._restored(self._plain.random())

    def uniform(self) -> Tensor:
        return self._restored(self._plain.uniform())

    def mutate(self, points: Tensor, patch: Tensor, area: float) -> Tensor:
        return self._restored(self._plain.mutate(self._in_units(points), patch, area))

    def longest(self) -> Tensor:
        return (self._plain.longest() * self.weights.max()).minimum(Norm.longest(self.norm, self))
