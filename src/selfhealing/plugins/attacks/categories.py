"""The default attack on a table whose categorical columns may change.

A gradient says little about a jump to another category. So combinations of categories are tried
outright, each with a short run on the numbers, and the best few get the whole cascade.
"""

from itertools import product
from math import prod
from random import shuffle
from typing import cast

import torch
from torch import Tensor

from selfhealing.api.attack import Goal, Target
from selfhealing.api.threat import Region
from selfhealing.plugins.attacks.cascade import Cascade
from selfhealing.plugins.attacks.climb import climb
from selfhealing.plugins.attacks.steps import Best
from selfhealing.plugins.threats.column_limits import Row

_PLANS = {"quick": (64, 1), "standard": (1024, 3), "thorough": (16384, 8)}
"""The most combinations that are tried together, and how many of them get the cascade."""
_STEPS, _MOST_PASSES, _MOST_ROWS = 3, 4, 2**15


class Categories(Cascade):
    """Tries every combination of categories or, if there are too many, a few columns at a time."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        best = Best(points := super().propose(target, region, labels))
        best.offer(points, target.margins(points, labels))
        groups, most = list(region.category_groups), _PLANS[self.effort][0]
        for _ in range(1 if len(_blocks(groups, most)) < 2 else _MOST_PASSES):
            shuffle(groups)
            for block in _blocks(groups, most):
                choices = torch.tensor([*product(*(range(g.start, g.stop) for g in block))])
                alive = (best.values <= 0).nonzero()[:, 0]
                for rows in alive.split(max(1, _MOST_ROWS // len(choices))) if len(alive) else ():
                    self._try(target, cast(Row, region), labels, best, rows, choices.to(alive))
        return best.points

    def _try(
        self, target: Target, region: Row, labels: Tensor, best: Best, rows: Tensor, choices: Tensor
    ) -> None:
        """`choices` has a row per combination, with the features that are 1 in it."""
        pairs = rows.repeat_interleave(len(choices))
        preference = best.points[pairs].scatter(1, choices.repeat(len(rows), 1), 2.0)
        pinned, aims = region.pinned(pairs, preference), labels[pairs]
        if not pinned.weights.any():
            best.offer_at(pairs, pinned.centre, target.margins(pinned.centre, aims))
            return
        points, values = climb(target, pinned, Goal(aims), None, _STEPS, 0.5)
        best.offer_at(pairs, points, values)
        leaders = values.view(len(rows), -1).topk(min(_PLANS[self.effort][1], len(choices))).indices
        places = (leaders + len(choices) * torch.arange(len(rows)).to(rows)[:, None]).flatten()
        if len(places := places[best.values[pairs[places]] <= 0]):
            points = super().propose(target, pinned[places], aims[places])
            best.offer_at(pairs[places], points, target.margins(points, aims[places]))


def _blocks(groups: list[slice], most: int) -> list[list[slice]]:
    """Runs of columns that have at most `most` combinations, or else one column."""
    blocks: list[list[slice]] = []
    for group in groups:
        if not blocks or prod(each.stop - each.start for each in (*blocks[-1], group)) > most:
            blocks.append([])
        blocks[-1].append(group)
    return blocks
