"""The Linf, L2 and L1 norms, and norms that limit which values change, as L0 does."""

from copy import copy
from math import inf

import torch
from torch import Tensor

from selfhealing._internal.torch.precision import running_sum
from selfhealing.api.region import Norm, Region, per_sample

_INTERIOR_SHARE = 0.15


class Linf(Norm):
    order, momentum, patch_share = inf, 0.5, 1.0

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
        """Vectors whose directions are uniform on the norm's sphere."""
        raise NotImplementedError

    def sample(self, region: Region) -> Tensor:
        noise = self.noise(region.centre) * (region.box[0] < region.box[1])
        free = noise.flatten(1).count_nonzero(1).clamp(min=1)
        length = region.radius * torch.rand_like(region.radius) ** (1 / free)
        return region.centre + self._at(noise, length).clamp(*region.box)

    def start(self, region: Region) -> Tensor:
        change = self._at(torch.randn_like(region.centre), region.radius)
        return self.project(region, region.centre + change)

    def longest(self, region: Region) -> Tensor:
        return region.radius

    def _at(self, vectors: Tensor, length: Tensor) -> Tensor:
        return vectors * per_sample(length / self.size(vectors).clamp(min=1e-12), vectors)

    def _usable(self, region: Region, points: Tensor, gradient: Tensor) -> Tensor:
        """The gradient without the values that press on a bound, which would use up the step."""
        if region.bounds is None:
            return gradient
        low, high = region.bounds
        rising = gradient.clamp(min=0).mul_((high - points).sign_())
        return rising.addcmul_(gradient.clamp(max=0), (points - low).sign_())


class L2(_Rounded):
    order, longest_step = 2, 4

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
        usable = self._usable(region, points, gradient)
        steepest = per_sample(usable.flatten(1).abs().amax(1), points).clamp(min=1e-37)
        return self._at(usable / steepest, region.radius)

    def _stretched(self, region: Region, change: Tensor, most: float, rounds: int) -> Tensor:
        """t·change, clipped, for the largest t ≤ `most` at which it then has the norm `radius`.

        The squared norm is concave and piecewise linear in t², so Newton's steps from 0 stay
        inside the ball, and reach its edge once they know which values are clipped.
        """
        room = (change.sign() * per_sample(region.radius, change)).clamp(*region.box).flatten(1)
        room = room.square_()
        wanted = change.flatten(1).square().mul_(room.sign())
        budget, square = region.radius.square(), torch.zeros_like(region.radius)
        for _ in range(rounds):
            gap = room.addcmul(wanted, square[:, None], value=-1).clamp_(min=0)
            used = (room - gap).sum(1)
            slope = gap.sign_().mul_(wanted).sum(1)
            square = (square + torch.where(slope > 0, (budget - used) / slope, 0)).clamp(0, most**2)
        return region.centre + (change * per_sample(square.sqrt(), change)).clamp(*region.box)


class L1(_Rounded):
    order, slowness, widening, patch_share = 1, 3, 2, 1 / 16

    def size(self, vectors: Tensor) -> Tensor:
        return vectors.flatten(1).abs().sum(1)

    def dual_size(self, vectors: Tensor) -> Tensor:
        return vectors.flatten(1).abs().amax(1)

    def noise(self, like: Tensor) -> Tensor:
        return torch.randn_like(like).sign() * torch.empty_like(like).exponential_()

    def project(self, region: Region, points: Tensor) -> Tensor:
        """Soft thresholding by the least amount that fits the ball, found by bisection."""
        change = points - region.centre
        wanted, room = change.abs().flatten(1), region.room(change).flatten(1)

        def kept(threshold: Tensor) -> Tensor:
            return (wanted - threshold[:, None]).clamp_(min=0).minimum(room)

        low = torch.zeros_like(region.radius)
        high = wanted.amax(1) * (kept(low).sum(1) > region.radius)
        for _ in range(20):
            middle = (low + high) / 2
            over = kept(middle).sum(1) > region.radius
            low, high = torch.where(over, middle, low), torch.where(over, high, middle)
        return region.centre + change.sign() * kept(high).reshape(change.shape)

    def furthest(self, region: Region, direction: Tensor) -> Tensor:
        """The budget is spent on the steepest values first."""
        order = direction.abs().flatten(1).argsort(1, descending=True)
        ranked = region.room(direction).flatten(1).gather(1, order)
        left = (region.radius[:, None] - running_sum(ranked, 1) + ranked).clamp(min=0)
        moved = torch.zeros_like(ranked).scatter(1, order, ranked.minimum(left))
        return region.centre + direction.sign() * moved.reshape(direction.shape)

    def direction(self, region: Region, points: Tensor, gradient: Tensor) -> Tensor:
        """As sparse as the perturbation has become (Croce and Hein, 2021)."""
        usable = self._usable(region, points, gradient)
        steepness = usable.abs().flatten(1)
        most = max(1, steepness.shape[1] // 5)
        count = ((points != region.centre).flatten(1).sum(1) / 1.5).long().clamp(1, most)
        least = steepness.topk(most, dim=1).values.gather(1, count[:, None] - 1)
        return self._at(usable.sign() * (steepness >= least).reshape(points.shape), region.radius)


class Sparse(Norm):
    """Limits which values change, and not by how much. A subclass defines `size` and `support`."""

    attack = "sparse"
    axis = 1
    """The axis of a batch of images that holds the channels."""

    def along(self, axis: int) -> "Sparse":
        """This norm for images that have their channels on `axis`."""
        turned = copy(self)
        turned.axis = axis
        return turned

    def pixels(self, values: Tensor) -> Tensor:
        """`values` summed over an image's channels."""
        colours = values.ndim == 4 and values.shape[self.axis] > 1
        return values.sum(self.axis, keepdim=True) if colours else values

    def support(self, gains: Tensor, radius: Tensor) -> Tensor:
        """The allowed set of values with the highest total gain, as a mask that broadcasts."""
        raise NotImplementedError

    def reach(self, radius: Tensor) -> Tensor:
        return torch.full_like(radius, inf)

    def project(self, region: Region, points: Tensor) -> Tensor:
        wanted = points - region.centre
        change = wanted.clamp(*region.box)
        return self._chosen(region, change, wanted.square() - (wanted - change).square())

    def furthest(self, region: Region, direction: Tensor) -> Tensor:
        change = direction.sign() * region.room(direction)
        return self._chosen(region, change, change * direction)

    def direction(self, region: Region, points: Tensor, gradient: Tensor) -> Tensor:
        return self.furthest(region, gradient) - points

    def ascend(self, region: Region, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """A short step can't enter a new set of values, so it is blended with the change so far."""
        size, change = min(size, 1), points - region.centre
        return self.furthest(region, size * _unit(gradient) + (1 - size) * _unit(change) / 2)

    def sample(self, region: Region) -> Tensor:
        low, high = region.box
        change = low.lerp(high, torch.rand_like(low))
        return self._chosen(region, change, torch.rand_like(low) * (low < high))

    def mutate(self, region: Region, points: Tensor, patch: Tensor, area: float) -> Tensor:
        """Some of the changed values are given up for random ones (after Croce et al., 2022)."""
        change, (low, high) = points - region.centre, region.box
        share = (area**0.5 / 2) * torch.rand_like(region.radius) + 0.5 / region.radius.clamp(min=1)
        # Each sample's search is its own, so all can share one draw, which is much cheaper.
        noise = torch.rand_like(self.pixels(change[:1]))
        kept = (noise - per_sample(share, noise)).gt_(0) * change.sign().abs_()
        gains = kept.add(noise, alpha=1e-3).mul_((high - low).sign_())
        return self._chosen(region, self.fresh(region).lerp_(change, kept), gains)

    def fresh(self, region: Region) -> Tensor:
        """Random changes: mostly to the further bound, and at times to anywhere between."""
        low, high = region.box
        noise = torch.rand_like(low[:1])
        inside = torch.rand(()) < _INTERIOR_SHARE
        return low.lerp(high, noise if inside else (high - low).mul_(noise).lt_(high))

    def longest(self, region: Region) -> Tensor:
        squares = torch.maximum(-region.box[0], region.box[1]).square()
        return (squares * self.support(squares, region.radius)).flatten(1).sum(1).sqrt()

    def _chosen(self, region: Region, change: Tensor, gains: Tensor) -> Tensor:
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


def _unit(vectors: Tensor) -> Tensor:
    return vectors / per_sample(vectors.flatten(1).abs().amax(1), vectors).clamp(min=1e-37)


NORMS = {norm: norm for norm in (Linf("linf"), L2("l2"), L1("l1"), L0("l0"))}
"""The norms that a `Ball` takes, by name."""
