"""The check that a solver's model answers as the estimator does, before a proof is believed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from selfhealing._internal.models.trees import Array
from selfhealing.harness.evaluation.trees.cuts import Cuts, Inexact, above
from selfhealing.harness.evaluation.trees.programs import Program

_MOST_ROWS, _MOST_VALUES = 4096, 2**22
"""Limits on the points that are held at once."""


class Witnesses:
    """Points on both sides of every threshold that a proof has met, with what it took them for.

    Each is led down to its threshold's node, so that the side it lies on changes the scores.
    """

    def __init__(self, cuts: Cuts, agrees: Callable[[Array, Array], bool]) -> None:
        """`agrees` says whether the estimator has, at some points, the scores of these sums."""
        self._agrees = agrees
        self._met = np.zeros(len(cuts.number), bool)
        self._splits: set[Any] = set()
        self._points: list[Array] = []
        self._sums: list[Array] = []
        self._size = max(1, min(_MOST_ROWS, _MOST_VALUES // len(cuts.template)))

    def add(self, program: Program) -> None:
        """Take the program's corners, its zeros, and the splits that no earlier one had."""
        self._hold(program, _landmarks(program))
        forks = self._new_forks(program)
        widest = max([2, *(group.stop - group.start for group in program.cuts.groups)])
        step = max(1, self._size // widest)
        for start in range(0, len(forks), step):
            self._hold(program, _beside(program, forks[start : start + step]))

    def check(self) -> None:
        """Raise `Inexact` unless the estimator agrees on all points that are held."""
        if self._points and not self._agrees(np.vstack(self._points), np.vstack(self._sums)):
            raise Inexact("it answers otherwise than its trees do beside some of their thresholds")
        self._points, self._sums = [], []

    def _hold(self, program: Program, points: Array) -> None:
        self._points.append(points)
        self._sums.append(_sums(program, points))
        if sum(map(len, self._points)) >= self._size:
            self.check()

    def _new_forks(self, program: Program) -> Array:
        """Return one fork for each split that is new. Many nodes may share a split."""
        cuts, forks = program.cuts, np.flatnonzero(~self._met[program.forks])
        nodes = program.forks[forks]
        # A node with several switches may have others within the next sample's reach.
        self._met[nodes] = np.isfinite(cuts.switches[nodes]).sum(1) <= 1
        keys = np.c_[cuts.forest.feature[nodes], cuts.partition[nodes], program.switches[forks]]
        splits = dict(zip(map(tuple, keys.tolist()), forks.tolist(), strict=True))
        new = [fork for split, fork in splits.items() if split not in self._splits]
        self._splits.update(splits)
        return np.array(new, int)


def _sums(program: Program, points: Array) -> Array:
    """Return (points, outputs): what `program` takes the sum of the trees to be."""
    values = np.zeros((program.flows, program.cuts.forest.value.shape[1]))
    np.add.at(values, program.leaf_flows, program.cuts.forest.value[program.leaves])
    fork_below = np.full(program.flows, -1)
    fork_below[program.fork_flows] = np.arange(len(program.forks))
    roots = np.flatnonzero(program.fork_flows == 0)
    forks, rows = np.tile(roots, len(points)), np.arange(len(points)).repeat(len(roots))
    flows, going = np.zeros_like(forks), np.arange(len(forks))
    while len(going):
        flows[going] = 1 + 2 * forks[going] + _side(program, forks[going], points, rows[going])
        forks[going] = fork_below[flows[going]]
        going = going[forks[going] >= 0]
    reached = values[flows].reshape(len(points), len(roots), values.shape[1])
    return values[0] + reached.sum(1)  # type: ignore[no-any-return]


def _landmarks(program: Program) -> Array:
    """Return both corners of the region, and its point with the most zeros."""
    nearest_zero = np.zeros_like(program.centre).clip(program.low, program.high)
    return np.stack([program.low, program.high, nearest_zero])


def _beside(program: Program, forks: Array) -> Array:
    """Return points that reach `forks`: on and just above each switch, and in each category."""
    cuts, arrived, points = program.cuts, _reaching(program, forks), []
    rows, places = np.nonzero(np.isfinite(program.switches[forks]))
    switches = program.switches[forks[rows], places]
    columns = cuts.number[program.forks[forks[rows]]]
    for values in (switches, above(switches)):
        points.append(arrived[rows])
        points[-1][np.arange(len(rows)), columns] = values
    partitions = cuts.partition[program.forks[forks]]
    for index, group in enumerate(cuts.groups):
        in_group = np.isin(partitions, np.flatnonzero(cuts.group_of == index))
        count = group.stop - group.start
        points.append(arrived[in_group].repeat(count, 0))
        points[-1][:, group] = np.tile(np.eye(count), (in_group.sum(), 1))
    return np.vstack(points)


def _side(program: Program, forks: Array, points: Array, rows: Array) -> Array:
    """Return 0 where the point of that row takes its fork's first flow, and else 1."""
    cuts, nodes = program.cuts, program.forks[forks]
    sides: Array = (points[rows, cuts.number[nodes]][:, None] > program.switches[forks]).sum(1) % 2
    if len(at := np.flatnonzero(cuts.partition[nodes] >= 0)):
        chosen = np.stack([group.start + points[:, group].argmax(1) for group in cuts.groups])
        partitions = cuts.partition[nodes[at]]
        sides[at] = ~cuts.opens_left[partitions, chosen[cuts.group_of[partitions], rows[at]]]
    return sides


def _reaching(program: Program, forks: Array) -> Array:
    """Return a point for each of `forks` that the forks above it send there."""
    cuts, points = program.cuts, np.tile(program.centre, (len(forks), 1))
    ruled_out = np.zeros(points.shape, bool)
    rows, flows = np.arange(len(forks)), program.fork_flows[forks]
    while len(rows := rows[flows > 0]):
        parents, sides = np.divmod(flows[flows > 0] - 1, 2)
        nodes, flows = program.forks[parents], program.fork_flows[parents]
        numeric = cuts.partition[nodes] < 0
        astray = numeric & (_side(program, parents, points, rows) != sides)
        switch = program.switches[parents[astray], 0]
        moved = np.where(sides[astray], above(switch), switch)
        points[rows[astray], cuts.number[nodes[astray]]] = moved
        for index, group in enumerate(cuts.groups):
            in_group = np.isin(cuts.partition[nodes], np.flatnonzero(cuts.group_of == index))
            left = cuts.opens_left[cuts.partition[nodes[in_group]], group]
            ruled_out[rows[in_group], group] |= left == sides[in_group, None]
    for group in cuts.groups:
        chosen = (points[:, group] - 2 * ruled_out[:, group]).argmax(1)
        points[:, group] = np.eye(group.stop - group.start)[chosen]
    return points
