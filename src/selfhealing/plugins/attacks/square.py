"""Random search over square patches (Andriushchenko et al., 2020). It needs no gradient.

For Linf it is the published search. For L2 and L1, a patch is added and the result is scaled back
to the ball's edge, which is simpler than the published moves, and works on any input shape.
"""

from bisect import bisect_left
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor

from selfhealing.api.attack import Target
from selfhealing.api.layout import apparent_channels
from selfhealing.api.norms import Sparse
from selfhealing.api.options import Plugin
from selfhealing.api.threat import Region
from selfhealing.plugins.attacks.steps import Best

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
"""Of every 10,000 queries, those after which the patch's area halves."""
_FIRST_AREA = 0.8
"""The share of the input that the first patches cover."""
_STRETCH = 25
"""Queries between looks at which samples are broken."""


class Square(Plugin):
    """Keeps each random patch that doesn't lower the margin."""

    queries: PositiveInt = 5000
    """Forward passes per sample, at most."""
    uses_gradients: ClassVar[bool] = False

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        axis = _channel_axis(region)
        images = region.centre.movedim(axis, 1)
        channels, _, width = _image_shape(images)
        stripes = _random_signs(images, channels, 1, width).expand(-1, *_image_shape(images))
        # Under L1 and L0, ties would put the whole budget in the first rows.
        weights = 1 + torch.rand_like(region.centre)
        start = region.furthest(stripes.reshape(images.shape).movedim(1, axis) * weights)
        return self.search(target, region, labels, start, _FIRST_AREA)

    def search(
        self, target: Target, region: Region, labels: Tensor, start: Tensor, area: float
    ) -> Tensor:
        """Search from `start`, with patches that first cover the share `area` of the input."""
        best, margin = Best(start), target.criterion.margin
        best.offer(start, margin(target.scores(start), labels))
        axis, patch = _channel_axis(region), start
        needs_patch = not isinstance(region.norm, Sparse)  # a sparse norm picks its own places
        last_area = min(area / 2, _FIRST_AREA / 2 ** len(_HALVINGS))
        for first in range(1, self.queries, _STRETCH):
            rows = best.unbroken()
            if not len(rows):
                break
            part, part_labels, part_best = region[rows], labels[rows], Best(best.points[rows])
            part_best.values = best.values[rows]
            for query in range(first, min(first + _STRETCH, self.queries)):
                halvings = bisect_left(_HALVINGS, 10_000 * query / self.queries)
                current_area = area * (last_area / area) ** (halvings / len(_HALVINGS))
                if needs_patch:
                    patch = _random_patch(
                        part_best.points.movedim(axis, 1), current_area * region.norm.patch_share
                    )
                    patch = patch.movedim(1, axis)
                tried = part.mutate(part_best.points, patch, current_area)
                part_best.offer(tried, margin(target.scores(tried), part_labels), ties=True)
            best.points[rows], best.values[rows] = part_best.points, part_best.values
        return best.points


def _channel_axis(region: Region) -> int:
    return 3 if apparent_channels(region.centre) == "last" else 1


def _image_shape(inputs: Tensor) -> tuple[int, int, int]:
    """Return a shape (channels, height, width) that any input can be seen in."""
    height, width = (1, 1, *inputs.shape[1:])[-2:]
    return inputs[0].numel() // (height * width), height, width


def _random_signs(like: Tensor, *shape: int) -> Tensor:
    return torch.randint(2, (len(like), *shape), device=like.device, dtype=like.dtype) * 2 - 1


def _random_patch(like: Tensor, area: float) -> Tensor:
    """Draw a square for each sample, with a random sign for each channel."""
    channels, height, width = _image_shape(like)
    side = area * width if height == 1 else (area * height * width) ** 0.5
    spans = []
    for length in (height, width):
        size = min(length, max(1, round(side)))
        corner = torch.randint(length - size + 1, (len(like), 1), device=like.device)
        offsets = torch.arange(length, device=like.device) - corner
        spans.append((offsets >= 0) & (offsets < size))
    rows = spans[0][:, None, :, None] * _random_signs(like, channels, 1, 1)
    return (rows * spans[1][:, None, None, :].to(like)).reshape(like.shape)
