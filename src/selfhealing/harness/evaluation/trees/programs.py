"""The leaves that one sample can reach, as a mixed-integer program (Kantchelian et al., 2016).

There is a binary variable for each cut within reach, which says that the number stays at or below
it, and one for each category. A unit of flow goes down each tree, as those variables let it.
"""

from functools import cached_property
from time import monotonic
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from selfhealing._internal.models.trees import Array
from selfhealing.harness.evaluation.trees.cuts import Cuts, above

_PROVEN_INFEASIBLE = "The problem is infeasible"
"""How SciPy's message starts. Its status won't do: HiGHS's model error has the same one."""


def is_infeasible(solved: Any) -> bool:
    """Say whether the result of `Program.solve` proves that there is no solution."""
    return bool(solved.status == 2 and solved.message.startswith(_PROVEN_INFEASIBLE))


class Program:
    """The program of one sample."""

    def __init__(self, cuts: Cuts, centre: Array, low: Array, high: Array, values: Array) -> None:
        """`values` are what the trees compare at `centre`."""
        self.cuts, self.centre, forest = cuts, centre, cuts.forest
        moving = low < high
        moving[list(cuts.marks)] &= centre[list(cuts.marks.values())] == 0
        self.low, self.high = (np.where(moving, end, centre) for end in (low, high))
        for group in cuts.groups:
            self.low[group] = self.high[group] = centre[group]
        # Flow 0 is the constant 1. Each fork, where both sides are within reach, adds two.
        nodes, trees = forest.roots, np.arange(len(forest.roots))
        flows, count, leaves, forks = np.zeros_like(nodes), 1, [], []
        while len(nodes):
            leaf = forest.children[nodes, 0] < 0
            leaves.append((nodes[leaf], flows[leaf], trees[leaf]))
            nodes, flows, trees = nodes[~leaf], flows[~leaf], trees[~leaf]
            number, switches = cuts.number[nodes, None], cuts.switches[nodes]
            passed = switches < self.low[number]
            within = ~passed & (switches < self.high[number])
            fork = within.any(1) | (cuts.partition[nodes] >= 0)
            forks.append((nodes[fork], flows[fork], np.where(within, switches, np.inf)[fork]))
            fixed, sides = nodes[~fork], passed[fork].sum(1, keepdims=True) % 2 ^ np.arange(2)
            left = forest.goes_left(fixed, values[forest.feature[fixed]])
            opened = cuts.children[nodes[fork, None], sides]
            nodes = np.append(forest.children[fixed, 1 - left], opened)
            flows = np.append(flows[~fork], count + np.arange(2 * fork.sum()))
            trees, count = np.append(trees[~fork], trees[fork].repeat(2)), count + 2 * fork.sum()
        self.leaves, self.leaf_flows, self.trees = map(np.concatenate, zip(*leaves, strict=True))
        self.forks, self.fork_flows, switches = map(np.concatenate, zip(*forks, strict=True))
        self.switches = np.sort(switches, 1)
        """Those of each fork that are within reach. Its first flow runs up to the lowest."""
        self.flows = int(count)
        self.excluded: list[Array] = []
        """Sets of flows that were tried, and may not all run again."""

    def gains(self, weights: Array) -> Array:
        """Return what each leaf adds to each weighted sum of scores, as (leaves, conditions)."""
        totals: Array = self.cuts.forest.value[self.leaves] @ weights.T
        return totals

    def most(self, weights: Array) -> Array:
        """Return an upper bound on each of those sums, from every tree's best leaf."""
        best = np.full((len(self.cuts.forest.roots), len(weights)), -np.inf)
        np.maximum.at(best, self.trees, self.gains(weights))
        totals: Array = best.sum(0)
        return totals

    def solve(self, weights: Array, least: Array, gap: float, seconds: float) -> Any:
        """Raise the first sum to within `gap` of its most, with each sum at least at `least`."""
        rules, _, width = self._rules
        sums = np.zeros((width, len(weights)))
        np.add.at(sums, self.leaf_flows, self.gains(weights))
        least, sums[0] = least - sums[0], 0  # a large constant would swamp the other coefficients
        scale = np.abs(sums).max() or 1.0
        rules = [*rules, LinearConstraint(sums.T / scale, least / scale, np.inf)]
        for flows in self.excluded:
            row = np.isin(np.arange(width), flows)[None].astype(float)
            rules.append(LinearConstraint(row, -np.inf, len(flows) - 1))
        deadline = monotonic() + seconds
        # HiGHS's presolve finds examples sooner, but it calls a few feasible programs infeasible.
        # So that answer is confirmed without it.
        for presolve in (True, False):
            left = max(0.0, deadline - monotonic())
            solved = milp(
                -sums[:, 0] / scale,
                integrality=(np.arange(width) >= self.flows).astype(int),
                bounds=Bounds(np.arange(width) == 0, 1),
                constraints=rules,
                options={"time_limit": left, "mip_rel_gap": gap, "presolve": presolve},
            )
            if not is_infeasible(solved):
                break
        return solved

    def point(self, solution: Array) -> Array:
        """Return the input that `solution` stands for, moving no number further than it must."""
        point, keys = self.centre.copy(), self._rules[1]
        columns, cuts = keys[:, 0].astype(int), keys[:, 1].astype(point.dtype)
        chosen = solution[self.flows :] > 0.5
        below = chosen[: len(keys)]
        np.minimum.at(point, columns[below], cuts[below])
        np.maximum.at(point, columns[~below], above(cuts[~below]))
        for group in self.cuts.groups:
            point[group] = chosen[len(keys) :][group]
        return point

    def exclude(self, solution: Array) -> None:
        """Rule out the leaves of `solution` as a whole, since the model got them right."""
        flows = np.unique(self.leaf_flows)
        self.excluded.append(flows[solution[flows] > 0.5])

    @cached_property
    def _rules(self) -> tuple[list[LinearConstraint], Array, int]:
        """The constraints; the column and value of each cut; and the number of variables."""
        cuts, forks, count = self.cuts, self.forks, len(self.forks)
        numeric, places = np.nonzero(np.isfinite(self.switches))
        pairs = np.c_[cuts.number[forks[numeric]], self.switches[numeric, places].astype(float)]
        keys, cut_of_switch = np.unique(pairs, axis=0, return_inverse=True)
        first_category = self.flows + len(keys)
        width = first_category + max((group.stop for group in cuts.groups), default=0)
        unit = sparse.eye_array(width, format="csr")
        # With z = 1 at or below a switch, the first flow is open by z₁, 1 + z₁ − z₂, z₁ − z₂ + z₃…
        counts = np.isfinite(self.switches).sum(1)
        even = np.flatnonzero((counts > 0) & (counts % 2 == 0))
        divided = np.flatnonzero(cuts.partition[forks] >= 0)
        owners, categories = np.nonzero(cuts.opens_left[cuts.partition[forks[divided]]])
        rows = np.r_[numeric, even, divided[owners]]
        columns = np.r_[
            self.flows + cut_of_switch.ravel(), np.zeros_like(even), first_category + categories
        ]
        signs = np.r_[(-1.0) ** places, np.ones(len(even) + len(owners))]
        opens_left = sparse.csr_array((signs, (rows, columns)), (count, width))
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
