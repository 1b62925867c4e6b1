"""One value at a time, across its whole range. It needs no gradient.

Other searches move values to the edge of what is allowed, and so pass over a model that fails
only in between. Where there are too many values to try each alone, groups of them are set to a
level together, and the most harmful group is halved until one value is left.
"""

from math import ceil
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor

from selfhealing.api.attack import Target
from selfhealing.api.options import Plugin
from selfhealing.api.threat import Region
from selfhealing.plugins.attacks.steps import Best

_MOST_LEVELS = 201
_GROUPS = 8
"""The groups that the values are first divided into, if they can't each be tried alone."""
_MOST_VALUES = 2**22
"""The most input values that are tried at once."""


class Sweep(Plugin):
    """Tries each value at evenly spaced levels and at 0, and keeps the change that harms most."""

    queries: PositiveInt = 5500
    """Forward passes per sample. If they cover every value at every level, none is grouped."""
    levels: PositiveInt = 21
    """The fewest levels. There are more where `queries` allows."""
    uses_gradients: ClassVar[bool] = False

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        return self.search(target, region, labels, region.centre)

    def search(
        self,
        target: Target,
        region: Region,
        labels: Tensor,
        start: Tensor,
        movable: Tensor | None = None,
    ) -> Tensor:
        """Return the best of `start` and its changes in one value that `movable` marks."""
        free = region.box[0] < region.box[1]
        free = (free if movable is None else free & movable).flatten(1)
        count = max(1, int(free.sum(1).max()))
        alone = count * self.levels <= self.queries
        levels = min(_MOST_LEVELS, self.queries // count) if alone else self.levels
        groups = count if alone else _GROUPS
        # Each level of each sample is a search of its own.
        shares = torch.linspace(0, 1, levels).to(start)
        samples = torch.arange(len(start), device=start.device)
        ranks = (free.cumsum(1) - 1).where(free, -1)  # each free value's place among the free ones
        best = Best(start)
        best.offer(start, target.margins(start, labels))
        for part in samples.split(max(1, _MOST_VALUES // (levels * start[0].numel()))):
            rows = part.repeat_interleave(levels)
            low, high = (corner.flatten(1) for corner in region[rows].corners)
            moved = low.lerp(high, shares.repeat(len(part))[:, None])
            # A model may treat 0 apart, as one on sparse features does, so it is a level too.
            nearest_to_zero = moved.abs() <= (high - low) / max(1, 2 * (levels - 1))
            may_be_zero = (low < moved) & (moved < high) & (low < 0) & (high > 0)
            moved = moved.where(~(nearest_to_zero & may_be_zero), 0).view_as(start[rows])
            points = _worst_single(
                target, labels[rows], start[rows], moved, ranks[rows], count, groups
            )
            points = region[rows].project(points)
            best.offer_at(rows, points, target.margins(points, labels[rows]))
        return best.points


def _worst_single(
    target: Target,
    labels: Tensor,
    start: Tensor,
    moved: Tensor,
    ranks: Tensor,
    width: int,
    groups: int,
) -> Tensor:
    """Return `start` with the most harmful one of its `width` free values taken from `moved`.

    That value is looked for in the worst of `groups` groups, and then in the worse half of that.
    """
    first = torch.zeros_like(ranks[:, :1])

    def changed(offset: int) -> Tensor:
        inside = (ranks >= first + offset) & (ranks < first + offset + width)
        return torch.where(inside.view_as(start), moved, start)

    while width > 1:
        width = ceil(width / groups)
        margins = [target.margins(changed(group * width), labels) for group in range(groups)]
        worst_group = torch.stack(margins, 1).argmax(1, keepdim=True)
        first = first + width * worst_group
        groups = 2
    return changed(0)
