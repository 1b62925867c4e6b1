"""The Linf, L2 and L1 norms, and norms that limit which values change, as L0 does."""

from copy import copy
from math import inf

import torch
from torch import Tensor

from selfhealing._internal.torch.precision import running_sum
from selfhealing.api.region import Norm, Region, per_sample

_INTERIOR_SHARE = 0.15
"""The share of a sparse random search's tries whose new values lie between the bounds."""


class Linf(Norm):
    order = inf
    momentum = 0.5
    patch_share = 1.0

    def size(self, vectors: Tensor) -> Tensor:
        return vectors.flatten(1).abs().amax(1)

    def dual_size(self, vectors: Tensor) -> Tensor:
        return vectors.flatten(1).abs().sum(1)

    def project(self, region: Region, points: Tensor) -> Tensor:
        return points.clamp(*region.corners)

    def furthest(self, region: Region, direction: Tensor) -> Tensor:
        return self.ascend(region, region.centre, direction, 1)

    def direction(self, region: Region, points: Tensor, gradient: Tensor) -> Tensor:
        return gradient.sign().mul_(per_sample(region.radius, points))

    def sample(self, region: Region) -> Tensor:
        noise = 2 * torch.rand_like(region.centre) - 1
        return self.project(region, region.centre + per_sample(region.radius, noise) * noise)

    def mutate(self, region: Region, points: Tensor, patch: Tensor, area: float) -> Tensor:
        return self.project(region, points.addcmul(patch, per_sample(2 * region.radius, points)))


class _Rounded(Norm):
    """What L1 and L2 share: a budget that all of a sample's values draw on."""

    def noise(self, like: Tensor) -> Tensor:
        """Draw vectors whose directions are uniform on the norm's sphere."""
        raise NotImplementedError

    def sample(self, region: Region) -> Tensor:
        noise = self.noise(region.centre) * (region.box[0] < region.box[1])
        free_values = noise.flatten(1).count_nonzero(1).clamp(min=1)
        length = region.radius * torch.rand_like(region.radius) ** (1 / free_values)
        return region.centre + self._scaled_to(noise, length).clamp(*region.box)

    def start(self, region: Region) -> Tensor:
        change = self._scaled_to(torch.randn_like(region.centre), region.radius)
        return self.project(region, region.centre + change)

    def longest(self, region: Region) -> Tensor:
        return region.radius

    def _scaled_to(self, vectors: Tensor, length: Tensor) -> Tensor:
        return vectors * per_sample(length / self.size(vectors).clamp(min=1e-12), vectors)

    def _feasible_gradient(self, region: Region, points: Tensor, gradient: Tensor) -> Tensor:
        """Zero the gradient of values that press on a bound, which would use up the step."""
        if region.bounds is None:
            return gradient
        low, high = region.bounds
        rising = gradient.clamp(min=0).mul_((high - points).sign_())
        return rising.addcmul_(gradient.clamp(max=0), (points - low).sign_())


class L2(_Rounded):
    order = 2
    longest_step = 4

    def size(self, vectors: Tensor) -> Tensor:
        return vectors.flatten(1).square().sum(1).sqrt()

    dual_size = size

    def noise(self, like: Tensor) -> Tensor:
        return torch.randn_like(like)

    def project(self, region: Region, points: Tensor) -> Tensor:
        return self._stretched(region, points - region.centre, most=1.0, rounds=4)

    def furthest(self, region: Region, direction: Tensor) -> Tensor:
        unit = direction / per_sample(self.size(direction), direction).clamp(min=1e-30)
        return self._stretched(region, unit, most=1e15, rounds=16)

    def direction(self, region: Region, points: Tensor, gradient: Tensor) -> Tensor:
        feasible = self._feasible_gradient(region, points, gradient)
        steepest = per_sample(feasible.flatten(1).abs().amax(1), points).clamp(min=1e-37)
        return self._scaled_to(feasible / steepest, region.radius)

    def _stretched(self, region: Region, change: Tensor, most: float, rounds: int) -> Tensor:
        """Add t·change, clipped, for the largest t ≤ `most` that keeps it within the radius.

        The squared norm is concave and piecewise linear in t², so Newton's steps from 0 stay
        inside the ball, and reach its edge once they know which values are clipped.
        """
        room = (change.sign() * per_sample(region.radius, change)).clamp(*region.box).flatten(1)
        room = room.square_()
        wanted = change.flatten(1).square().mul_(room.sign())
        budget, t_squared = region.radius.square(), torch.zeros_like(region.radius)
        for _ in range(rounds):
            gap = room.addcmul(wanted, t_squared[:, None], value=-1).clamp_(min=0)
            used = (room - gap).sum(1)
            slope = gap.sign_().mul_(wanted).sum(1)
            t_squared = (t_squared + torch.where(slope > 0, (budget - used) / slope, 0)).clamp(
                0, most**2
            )
        return region.centre + (change * per_sample(t_squared.sqrt(), change)).clamp(*region.box)


class L1(_Rounded):
    order = 1
    slowness = 3
    widening = 2
    patch_share = 1 / 16

    def size(self, vectors: Tensor) -> Tensor:
        return vectors.flatten(1).abs().sum(1)

    def dual_size(self, vectors: Tensor) -> Tensor:
        return vectors.flatten(1).abs().amax(1)

    def noise(self, like: Tensor) -> Tensor:
        return torch.randn_like(like).sign() * torch.empty_like(like).exponential_()

    def project(self, region: Region, points: Tensor) -> Tensor:
        """Soft-threshold by the least amount that fits the ball, which bisection finds."""
        change = points - region.centre
        wanted, room = change.abs().flatten(1), region.room(change).flatten(1)

        def kept(threshold: Tensor) -> Tensor:
            return (wanted - threshold[:, None]).clamp_(min=0).minimum(room)

        low = torch.zeros_like(region.radius)
        outside = kept(low).sum(1) > region.radius
        high = wanted.amax(1) * outside
        for _ in range(20):
            middle = (low + high) / 2
            over = kept(middle).sum(1) > region.radius
            low, high = torch.where(over, middle, low), torch.where(over, high, middle)
        return region.centre + change.sign() * kept(high).reshape(change.shape)

    def furthest(self, region: Region, direction: Tensor) -> Tensor:
        """Spend the budget on the steepest values first."""
        order = direction.abs().flatten(1).argsort(1, descending=True)
        room = region.room(direction).flatten(1).gather(1, order)
        budget_left = (region.radius[:, None] - running_sum(room, 1) + room).clamp(min=0)
        moved = torch.zeros_like(room).scatter(1, order, room.minimum(budget_left))
        return region.centre + direction.sign() * moved.reshape(direction.shape)

    def direction(self, region: Region, points: Tensor, gradient: Tensor) -> Tensor:
        """Return a step as sparse as the perturbation has become (Croce and Hein, 2021)."""
        feasible = self._feasible_gradient(region, points, gradient)
        steepness = feasible.abs().flatten(1)
        most = max(1, steepness.shape[1] // 5)
        count = ((points != region.centre).flatten(1).sum(1) / 1.5).long().clamp(1, most)
        threshold = steepness.topk(most, dim=1).values.gather(1, count[:, None] - 1)
        return self._scaled_to(
            feasible.sign() * (steepness >= threshold).reshape(points.shape), region.radius
        )


class Sparse(Norm):
    """Limits which values change, and not by how much. A subclass defines `size` and `support`."""

    attack = "sparse"
    axis = 1
    """The axis of a batch of images that holds the channels."""

    def along(self, axis: int) -> "Sparse":
        """Return this norm for images that have their channels on `axis`."""
        turned = copy(self)
        turned.axis = axis
        return turned

    def pixels(self, values: Tensor) -> Tensor:
        """Sum `values` over an image's channels."""
        colours = values.ndim == 4 and values.shape[self.axis] > 1
        return values.sum(self.axis, keepdim=True) if colours else values

    def support(self, gains: Tensor, radius: Tensor) -> Tensor:
        """Return the allowed set of values with the highest total gain, as a broadcasting mask."""
        raise NotImplementedError

    def reach(self, radius: Tensor) -> Tensor:
        return torch.full_like(radius, inf)

    def project(self, region: Region, points: Tensor) -> Tensor:
        wanted = points - region.centre
        change = wanted.clamp(*region.box)
        return self._on_best_support(region, change, wanted.square() - (wanted - change).square())

    def furthest(self, region: Region, direction: Tensor) -> Tensor:
        change = direction.sign() * region.room(direction)
        return self._on_best_support(region, change, change * direction)

    def direction(self, region: Region, points: Tensor, gradient: Tensor) -> Tensor:
        return self.furthest(region, gradient) - points

    def ascend(self, region: Region, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Move to the furthest point along a blend of the gradient and the change so far.

        A short step alone could not enter a new set of values.
        """
        size, change = min(size, 1), points - region.centre
        return self.furthest(
            region, size * _scaled_to_peak(gradient) + (1 - size) * _scaled_to_peak(change) / 2
        )

    def sample(self, region: Region) -> Tensor:
        low, high = region.box
        change = low.lerp(high, torch.rand_like(low))
        return self._on_best_support(region, change, torch.rand_like(low) * (low < high))

    def mutate(self, region: Region, points: Tensor, patch: Tensor, area: float) -> Tensor:
        """Give up some of the changed values for random ones (after Croce et al., 2022)."""
        change = points - region.centre
        low, high = region.box
        dropped_share = (area**0.5 / 2) * torch.rand_like(
            region.radius
        ) + 0.5 / region.radius.clamp(min=1)
        # Each sample's search is its own, so all can share one draw, which is much cheaper.
        noise = torch.rand_like(self.pixels(change[:1]))
        kept = (noise - per_sample(dropped_share, noise)).gt_(0) * change.sign().abs_()
        gains = kept.add(noise, alpha=1e-3).mul_((high - low).sign_())
        return self._on_best_support(region, self.fresh(region).lerp_(change, kept), gains)

    def fresh(self, region: Region) -> Tensor:
        """Draw random changes: mostly to the further bound, and at times to anywhere between."""
        low, high = region.box
        noise = torch.rand_like(low[:1])
        if torch.rand(()) < _INTERIOR_SHARE:
            return low.lerp(high, noise)
        goes_up = (high - low).mul_(noise).lt_(high)
        return low.lerp(high, goes_up)

    def longest(self, region: Region) -> Tensor:
        squares = torch.maximum(-region.box[0], region.box[1]).square()
        return (squares * self.support(squares, region.radius)).flatten(1).sum(1).sqrt()

    def _on_best_support(self, region: Region, change: Tensor, gains: Tensor) -> Tensor:
        """Apply `change` to the allowed set of values that has the highest `gains`."""
        return region.centre + change * self.support(gains, region.radius)


class L0(Sparse):
    """The number of values that change or, in an image with channels, of pixels."""

    order = 0

    def size(self, vectors: Tensor) -> Tensor:
        return self.pixels(vectors.abs()).flatten(1).count_nonzero(1).to(vectors.dtype)

    def support(self, gains: Tensor, radius: Tensor) -> Tensor:
        totals = self.pixels(gains)
        flat = totals.flatten(1)
        best = flat.topk(int(radius.max().clamp(max=flat.shape[1])), dim=1).indices
        allowed = torch.arange(best.shape[1], device=best.device) < radius[:, None].floor()
        return torch.zeros_like(flat).scatter_(1, best, allowed.to(flat)).view_as(totals)


def _scaled_to_peak(vectors: Tensor) -> Tensor:
    """Scale each sample so that its largest magnitude is 1."""
    return vectors / per_sample(vectors.flatten(1).abs().amax(1), vectors).clamp(min=1e-37)


NORMS = {norm: norm for norm in (Linf("linf"), L2("l2"), L1("l1"), L0("l0"))}
"""The norms that a `Ball` takes, by name."""
