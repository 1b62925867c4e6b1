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

_MOST_COMBINATIONS = {"quick": 64, "standard": 1024, "thorough": 16384}
"""The most combinations that are tried together."""
_FINALISTS = {"quick": 1, "standard": 3, "thorough": 8}
"""How many of each sample's best combinations get the whole cascade."""
_STEPS = 3
"""The length of the short run on the numbers."""
_MOST_PASSES = 4
"""The passes over the columns, in shuffled order, where they can't all be tried together."""
_MOST_ROWS = 2**15
"""The most pairs of a sample and a combination that are tried at once."""


class Categories(Cascade):
    """Tries every combination of categories or, if there are too many, a few columns at a time."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        points = super().propose(target, region, labels)
        best = Best(points)
        best.offer(points, target.margins(points, labels))
        groups, most = list(region.category_groups), _MOST_COMBINATIONS[self.effort]
        passes = _MOST_PASSES if len(_blocks(groups, most)) > 1 else 1
        for _ in range(passes):
            shuffle(groups)
            for block in _blocks(groups, most):
                alive = best.unbroken()
                if not len(alive):
                    continue
                features = [range(group.start, group.stop) for group in block]
                choices = torch.tensor(list(product(*features))).to(alive)
                for rows in alive.split(max(1, _MOST_ROWS // len(choices))):
                    self._try_choices(target, cast(Row, region), labels, best, rows, choices)
        return best.points

    def _try_choices(
        self, target: Target, region: Row, labels: Tensor, best: Best, rows: Tensor, choices: Tensor
    ) -> None:
        """Try each of `choices` on each of `rows`, and offer the results to `best`.

        `choices` has a row per combination, with the features that are 1 in it.
        """
        pairs = rows.repeat_interleave(len(choices))
        preference = best.points[pairs].scatter(1, choices.repeat(len(rows), 1), 2.0)
        pinned, pair_labels = region.pinned(pairs, preference), labels[pairs]
        if not pinned.weights.any():
            best.offer_at(pairs, pinned.centre, target.margins(pinned.centre, pair_labels))
            return
        points, values = climb(target, pinned, Goal(pair_labels), None, _STEPS, 0.5)
        best.offer_at(pairs, points, values)
        count = min(_FINALISTS[self.effort], len(choices))
        leaders = values.view(len(rows), -1).topk(count).indices
        first_pair = len(choices) * torch.arange(len(rows)).to(rows)[:, None]
        finalists = (first_pair + leaders).flatten()
        finalists = finalists[best.values[pairs[finalists]] <= 0]
        if len(finalists):
            points = super().propose(target, pinned[finalists], pair_labels[finalists])
            best.offer_at(pairs[finalists], points, target.margins(points, pair_labels[finalists]))


def _blocks(groups: list[slice], most: int) -> list[list[slice]]:
    """Divide the columns into runs that have at most `most` combinations, or else one column."""
    blocks: list[list[slice]] = []
    for group in groups:
        if not blocks or prod(column.stop - column.start for column in (*blocks[-1], group)) > most:
            blocks.append([])
        blocks[-1].append(group)
    return blocks
