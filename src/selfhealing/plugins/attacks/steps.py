"""What gradient attacks share: the direction of a step, and remembering the best point."""

import torch
from torch import Tensor

from selfhealing.api.threat import Region, per_sample

LONGEST = {"linf": 2, "l2": 4, "l1": 2}
"""The best first step of a decaying schedule, in radii."""
SLOWNESS = {"linf": 1, "l2": 1, "l1": 3}
"""How many times more steps a run needs to converge."""


def direction(region: Region, points: Tensor, gradient: Tensor) -> Tensor:
    """The step for a step size of 1, which is about as long as the region's radius."""
    radius = per_sample(region.radius, points)
    if region.norm == "linf":
        return gradient.sign() * radius
    if region.bounds is not None:  # values that press on a bound must not use up the step
        low, high = region.bounds
        rising, falling = gradient.clamp(min=0), gradient.clamp(max=0)
        gradient = rising * (high - points).sign() + falling * (points - low).sign()
    steepness = gradient.abs().flatten(1)
    if region.norm == "l2":
        step = gradient / per_sample(steepness.amax(1), points).clamp(min=1e-37)
    else:  # as sparse as the perturbation has become (Croce and Hein, 2021)
        most = max(1, steepness.shape[1] // 5)
        count = ((points != region.centre).flatten(1).sum(1) / 1.5).long().clamp(1, most)
        least = steepness.topk(most, dim=1).values.gather(1, count[:, None] - 1)
        step = gradient.sign() * (steepness >= least).reshape(points.shape)
    return step * (radius / per_sample(region.size(step), points).clamp(min=1e-12))


def blended(velocity: Tensor, gradient: Tensor, region: Region) -> Tensor:
    """Momentum, which helps where a step keeps only the gradient's signs: under Linf."""
    if region.norm != "linf":
        return gradient
    scale = gradient.abs().flatten(1).mean(1).clamp_(min=1e-37)
    return 0.5 * velocity + gradient / per_sample(scale, gradient)


class Best:
    """The point of highest value so far, per sample. Updating it needs no host round trip."""

    def __init__(self, points: Tensor) -> None:
        self.points = points.clone()
        self.values = torch.full((len(points),), -torch.inf, device=points.device).double()

    def offer(self, points: Tensor, values: Tensor) -> Tensor:
        """Keep the points that are better, and say which they were."""
        better = values > self.values
        self.points = torch.where(per_sample(better, points), points, self.points)
        self.values = torch.where(better, values, self.values)
        return better

    def offer_at(self, rows: Tensor, points: Tensor, values: Tensor) -> None:
        """Offer points for some of the samples. A sample may appear more than once."""
        values = values.double().nan_to_num(-torch.inf)
        highest = self.values.scatter_reduce(0, rows, values, "amax")
        winners = ((values == highest[rows]) & (values > self.values[rows])).nonzero()[:, 0]
        last = (
            torch.full_like(self.values, -1)
            .long()
            .scatter_reduce(0, rows[winners], winners, "amax")
        )
        self.points[last >= 0] = points[last[last >= 0]]
        self.values = highest


def ranked_rivals(scores: Tensor, labels: Tensor, most: int) -> Tensor:
    """Up to `most` wrong classes per sample, from the highest score down."""
    wrong = scores.scatter(1, labels[:, None], -torch.inf)
    return wrong.topk(min(most, scores.shape[1] - 1), dim=1).indices
