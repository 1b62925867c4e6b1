"""Random search over square patches (Andriushchenko et al., 2020). It needs no gradient.

For Linf it is the published search. For L2 and L1, a patch is added and the result is scaled back
to the ball's edge, which is simpler than the published moves, and works on any input shape.
"""

from bisect import bisect_left

import torch
from pydantic import PositiveInt
from torch import Tensor

from selfhealing.api.attack import Target
from selfhealing.api.options import Plugin
from selfhealing.api.scores import margin
from selfhealing.api.threat import Region, per_sample
from selfhealing.plugins.attacks.steps import Best

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
"""Of every 10,000 queries, those after which the patch's area halves."""
_STRETCH = 25
"""Queries between looks at which samples are broken."""


class Square(Plugin):
    """Keeps each random patch that doesn't lower the margin."""

    queries: PositiveInt = 5000
    """Forward passes per sample, at most."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        channels, _, width = _picture(region.centre)
        stripes = _signs(region.centre, channels, 1, width).expand(-1, *_picture(region.centre))
        best = Best(region.centre)
        start = _to_edge(region, stripes.reshape(region.centre.shape))
        best.offer(start, margin(target.scores(start), labels))
        for first in range(1, self.queries, _STRETCH):
            rows = (best.values <= 0).nonzero()[:, 0]
            if not len(rows):
                break
            part, points, values = region[rows], best.points[rows], best.values[rows]
            for query in range(first, min(first + _STRETCH, self.queries)):
                area = 0.8 / 2 ** bisect_left(_HALVINGS, 10_000 * query / self.queries)
                tried = _moved(part, points, area)
                reached = margin(target.scores(tried), labels[rows])
                points = torch.where(per_sample(reached >= values, points), tried, points)
                values = values.maximum(reached)
            best.points[rows], best.values[rows] = points, values
        return best.points


def _picture(inputs: Tensor) -> tuple[int, int, int]:
    """Any input as (channels, height, width)."""
    height, width = (1, 1, *inputs.shape[1:])[-2:]
    return inputs[0].numel() // (height * width), height, width


def _signs(like: Tensor, *shape: int) -> Tensor:
    return torch.randint(2, (len(like), *shape), device=like.device, dtype=like.dtype) * 2 - 1


def _patch(like: Tensor, area: float) -> Tensor:
    """A random square per sample, with a random sign per channel."""
    channels, height, width = _picture(like)
    side = area * width if height == 1 else (area * height * width) ** 0.5
    spans = []
    for length in (height, width):
        size = min(length, max(1, round(side)))
        corner = torch.randint(length - size + 1, (len(like), 1), device=like.device)
        offsets = torch.arange(length, device=like.device) - corner
        spans.append((offsets >= 0) & (offsets < size))
    inside = spans[0][:, None, :, None] & spans[1][:, None, None, :]
    return (inside * _signs(like, channels, 1, 1)).reshape(like.shape)


def _moved(region: Region, points: Tensor, area: float) -> Tensor:
    if region.norm == "linf":
        return region.project(points + 2 * per_sample(region.radius, points) * _patch(points, area))
    patch = _patch(points, area / (4 if region.norm == "l2" else 16))
    weight = region.radius * (0.15 + 0.5 * area**0.5) * (0.3 + torch.rand_like(region.radius))
    return _to_edge(
        region, points - region.centre + patch * per_sample(weight / region.size(patch), patch)
    )


def _to_edge(region: Region, change: Tensor) -> Tensor:
    scale = region.radius / region.size(change).clamp(min=1e-30)
    return region.centre + (change * per_sample(scale, change)).clamp(*region.box)
