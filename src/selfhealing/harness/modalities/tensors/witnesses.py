"""The check that a solver's model answers as the estimator does, before a proof is believed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from selfhealing._models.trees import Array
from selfhealing.harness.modalities.tensors.cuts import Cuts, Inexact
from selfhealing.harness.modalities.tensors.programs import Program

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
        self._hold(program, program.landmarks())
        forks = self._new_forks(program)
        widest = max([2, *(group.stop - group.start for group in program.cuts.groups)])
        step = max(1, self._size // widest)
        for start in range(0, len(forks), step):
            self._hold(program, program.beside(forks[start : start + step]))

    def check(self) -> None:
        """Raise `Inexact` unless the estimator agrees on all points that are held."""
        if self._points and not self._agrees(np.vstack(self._points), np.vstack(self._sums)):
            raise Inexact("it answers otherwise than its trees do beside some of their thresholds")
        self._points, self._sums = [], []

    def _hold(self, program: Program, points: Array) -> None:
        self._points.append(points)
        self._sums.append(program.sums(points))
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
