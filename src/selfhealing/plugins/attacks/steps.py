"""What gradient attacks share: momentum, and remembering the best point."""

import torch
from torch import Tensor

from selfhealing.api.attack import Target
from selfhealing.api.errors import InputError
from selfhealing.api.tasks import Classes
from selfhealing.api.threat import Region, per_sample


def blended(velocity: Tensor, gradient: Tensor, region: Region) -> Tensor:
    """Return the gradient with the norm's own amount of momentum."""
    if not region.norm.momentum:
        return gradient
    scale = gradient.abs().flatten(1).mean(1).clamp_(min=1e-37)
    return (region.norm.momentum * velocity).addcdiv_(gradient, per_sample(scale, gradient))


def needs_classes(target: Target, name: str) -> None:
    """Refuse any other criterion, for an attack that can only look for any wrong class."""
    if type(target.criterion) is not Classes:
        raise InputError(f"{name} is for the task classes, without a target: use cascade or pgd")


class Best:
    """The point of highest value so far, per sample. Updating it needs no host round trip."""

    def __init__(self, points: Tensor) -> None:
        self.points = points.clone()
        self.values = points.new_full((len(points),), -torch.inf)

    def unbroken(self) -> Tensor:
        """Return the rows whose best margin so far doesn't fool the model."""
        return (self.values <= 0).nonzero()[:, 0]

    def offer(self, points: Tensor, values: Tensor, ties: bool = False) -> Tensor:
        """Keep the points that are better, and say which they were."""
        better = values >= self.values if ties else values > self.values
        if points.is_cpu:  # where copying a few rows is faster than a pass over all
            rows = better.nonzero()[:, 0]
            self.points.index_copy_(0, rows, points.index_select(0, rows))
        else:
            self.points = torch.where(per_sample(better, points), points, self.points)
        self.values = torch.where(better, values.to(self.values), self.values)
        return better

    def offer_at(self, rows: Tensor, points: Tensor, values: Tensor) -> None:
        """Offer points for some of the samples. A sample may appear more than once."""
        values = values.to(self.values).nan_to_num(-torch.inf)
        highest = self.values.scatter_reduce(0, rows, values, "amax")
        winners = ((values == highest[rows]) & (values > self.values[rows])).nonzero()[:, 0]
        # Of a sample's equally good points, the last is taken.
        no_winner = torch.full_like(self.values, -1).long()
        last = no_winner.scatter_reduce(0, rows[winners], winners, "amax")
        self.points[last >= 0] = points[last[last >= 0]]
        self.values = highest
