"""The leaves that one sample can reach, as a mixed-integer program (Kantchelian et al., 2016).

There is a binary variable for each cut within reach, which says that the number stays at or below
it, and one for each category. A unit of flow goes down each tree, as those variables let it.
"""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from selfhealing._models.trees import Array
from selfhealing.harness.modalities.tensors.cuts import Cuts


class Program:
    def __init__(self, cuts: Cuts, centre: Array, low: Array, high: Array, values: Array) -> None:
        """`values` are what the trees compare at `centre`."""
        self.cuts, self.centre, forest = cuts, centre, cuts.forest
        moving = np.append(low < high, False)
        moving[list(cuts.marks)] &= centre[list(cuts.marks.values())] == 0
        # Flow 0 is the constant 1. Each fork, where both sides are within reach, adds two.
        nodes, trees = forest.roots, np.arange(len(forest.roots))
        flows, count, leaves, forks = np.zeros_like(nodes), 1, [], []
        while len(nodes):
            leaf = forest.children[nodes, 0] < 0
            leaves.append((nodes[leaf], flows[leaf], trees[leaf]))
            nodes, flows, trees = nodes[~leaf], flows[~leaf], trees[~leaf]
            number, cut = cuts.number[nodes], cuts.cut[nodes]
            fork = moving[number] & (low[number] <= cut) & (cut < high[number])
            fork |= cuts.group[nodes] >= 0
            forks.append((nodes[fork], flows[fork]))
            fixed = nodes[~fork]
            left = forest.goes_left(fixed, values[forest.feature[fixed]])
            nodes = np.append(forest.children[fixed, 1 - left], cuts.children[nodes[fork]])
            flows = np.append(flows[~fork], count + np.arange(2 * fork.sum()))
            trees, count = np.append(trees[~fork], trees[fork].repeat(2)), count + 2 * fork.sum()
        self.leaves, self.leaf_flows, self.trees = map(np.concatenate, zip(*leaves, strict=True))
        self.forks, self.fork_flows = map(np.concatenate, zip(*forks, strict=True))
        self.flows = int(count)
        self.excluded: list[Array] = []
        """Sets of flows that were tried, and may not all run again."""

    def gains(self, weights: Array) -> Array:
        """(leaves, conditions): what each leaf adds to each weighted sum of the scores."""
        found: Array = self.cuts.forest.value[self.leaves] @ weights.T
        return found

    def most(self, weights: Array) -> Array:
        """An upper bound on each of those sums: every tree's best leaf."""
        best = np.full((len(self.cuts.forest.roots), len(weights)), -np.inf)
        np.maximum.at(best, self.trees, self.gains(weights))
        found: Array = best.sum(0)
        return found

    def solve(self, weights: Array, least: Array, gap: float, seconds: float) -> Any:
        """Raise the first sum to within `gap` of its most, with each sum at least at `least`."""
        rules, _, width = self._rules
        sums = np.zeros((width, len(weights)))
        np.add.at(sums, self.leaf_flows, self.gains(weights))
        scale = np.abs(sums[1:]).max(initial=0) or 1.0
        rules = [*rules, LinearConstraint(sums.T / scale, least / scale, np.inf)]
        for flows in self.excluded:
            row = np.isin(np.arange(width), flows)[None].astype(float)
            rules.append(LinearConstraint(row, -np.inf, len(flows) - 1))
        return milp(
            -sums[:, 0] / scale,
            integrality=(np.arange(width) >= self.flows).astype(int),
            bounds=Bounds(np.arange(width) == 0, 1),
            constraints=rules,
            options={"time_limit": seconds, "mip_rel_gap": gap},
        )

    def point(self, solution: Array) -> Array:
        """The input that `solution` stands for, with each number moved no further than it must."""
        point, keys, chosen = self.centre.copy(), self._rules[1], solution[self.flows :] > 0.5
        columns, cuts, below = (
            keys[:, 0].astype(int),
            keys[:, 1].astype(point.dtype),
            chosen[: len(keys)],
        )
        np.minimum.at(point, columns[below], cuts[below])
        np.maximum.at(point, columns[~below], np.nextafter(cuts[~below], cuts.dtype.type(np.inf)))
        for group in self.cuts.groups:
            point[group] = chosen[len(keys) :][group]
        return point

    def exclude(self, solution: Array) -> None:
        flows = np.unique(self.leaf_flows)
        self.excluded.append(flows[solution[flows] > 0.5])

    @cached_property
    def _rules(self) -> tuple[list[LinearConstraint], Array, int]:
        """The constraints; the column and value of each cut; and the number of variables."""
        cuts, forks, count = self.cuts, self.forks, len(self.forks)
        numeric = np.flatnonzero(cuts.group[forks] < 0)
        pairs = np.stack([cuts.number[forks[numeric]], cuts.cut[forks[numeric]].astype(float)], 1)
        keys, own = np.unique(pairs, axis=0, return_inverse=True)
        first_category = self.flows + len(keys)
        width = first_category + max((group.stop for group in cuts.groups), default=0)
        unit = sparse.eye_array(width, format="csr")
        rows, columns = [numeric], [self.flows + own.ravel()]
        for at in np.flatnonzero(cuts.group[forks] >= 0):
            columns.append(first_category + cuts.left_for[forks[at]])
            rows.append(np.full(len(columns[-1]), at))
        places = np.concatenate(rows), np.concatenate(columns)
        opens_left = sparse.csr_array((np.ones(len(places[0])), places), (count, width))
        left, right = unit[1 + 2 * np.arange(count)], unit[2 + 2 * np.arange(count)]
        ordered = self.flows + np.flatnonzero(keys[1:, 0] == keys[:-1, 0])
        rules = [
            LinearConstraint(left + right - unit[self.fork_flows], 0, 0),
            LinearConstraint(left - opens_left, -np.inf, 0),
            LinearConstraint(right + opens_left, -np.inf, 1),
            LinearConstraint(unit[ordered] - unit[ordered + 1], -np.inf, 0),
        ]
        for group in cuts.groups:
            one: Array = unit[first_category + np.arange(group.start, group.stop)].sum(0)
            rules.append(LinearConstraint(one, 1, 1))
        return rules, keys, width
