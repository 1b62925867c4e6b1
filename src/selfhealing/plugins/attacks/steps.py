"""What gradient attacks share: the direction of a step, and remembering the best point."""

import torch
from torch import Tensor

from selfhealing.api.threat import Region, per_sample


def direction(region: Region, points: Tensor, gradient: Tensor) -> Tensor:
    """The step for a step size of 1, which is about as long as the region's radius."""
    radius = per_sample(region.radius, points)
    if region.norm == "linf":
        return gradient.sign() * radius
    # Values that press on a bound can't move, and must not use up the step.
    if region.bounds is not None:
        low, high = region.bounds
        gradient = (
            gradient
            * (
                (gradient.sign() + 1) * (high - points) + (1 - gradient.sign()) * (points - low)
            ).sign()
        )
    gradient = gradient / per_sample(gradient.flatten(1).abs().amax(1), points).clamp(min=1e-37)
    if region.norm == "l2":
        return gradient * (radius / per_sample(region.size(gradient), points).clamp(min=1e-12))
    # The projection keeps only the largest changes, so an L1 step is sized by its largest value.
    reach = (
        radius if region.bounds is None else radius.clamp(max=region.bounds[1] - region.bounds[0])
    )
    return gradient * reach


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
