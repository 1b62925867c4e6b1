"""Which input decides each split of a forest, and at which value.

A pipeline may scale, fill or encode each column first. So a cut is found by bisecting over the
inputs' own floating-point values, through the real preprocessing and the library's own rounding.
"""

from collections.abc import Callable

import numpy as np
import torch
from sklearn import impute, preprocessing
from torch import Tensor

from selfhealing._models.estimators import Estimator, transformers
from selfhealing._models.trees import Array, Forest
from selfhealing.api.region import Region

_MONOTONE = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
    preprocessing.Binarizer,
)
_MOST_ROWS = 4096


class Inexact(Exception):
    """Why the solver doesn't apply."""


class Cuts:
    """A column here is one number that may move, or one group of categories."""

    def __init__(self, model: Estimator, forest: Forest, region: Region) -> None:
        _check_steps(model)
        self.forest, self.model, table = forest, model, model.form
        self.groups: list[slice] = list(getattr(region, "groups", ()))
        low, high = (each.cpu().numpy() for each in region.corners)
        free: Array = np.asarray((low < high).any(0))
        for group in self.groups:
            free[group] = False
        if any(free[table.places[name]].any() for name in getattr(table, "categories", ())):  # type: ignore[attr-defined]
            raise Inexact("its categories are moved as numbers")
        self.marks = {table.places[n].start: at for n, at in getattr(table, "gaps", {}).items()}  # type: ignore[attr-defined]
        self.template = region.centre[0].cpu().numpy().copy()
        self.template[list(self.marks.values())] = 0
        self.number = np.full(len(forest.feature), -1)
        """For each node, the number that decides it, or −1."""
        self.cut = np.zeros(len(forest.feature), low.dtype)
        """The largest value of that number that goes to the first of its `children`."""
        self.children = forest.children.copy()
        self.group = np.full(len(forest.feature), -1)
        """For each node, the group that decides it, or −1."""
        self.left_for: dict[int, Array] = {}
        """For such a node, the features of the categories that go left."""
        self._numbers(np.flatnonzero(free), low.min(0), high.max(0))
        for index, group in enumerate(self.groups):
            self._categories(index, group)

    def matrix(self, rows: Array | Tensor) -> Array:
        """The values that the trees compare, for some inputs."""
        parts = torch.as_tensor(rows).split(_MOST_ROWS)
        return np.vstack([self.forest.matrix(self.model.features(each)) for each in parts])

    def _with(self, columns: Array, values: Array) -> Array:
        rows = np.tile(self.template, (len(columns), 1))
        rows[np.arange(len(columns)), columns] = values
        return self.matrix(rows)

    def _numbers(self, columns: Array, low: Array, high: Array) -> None:
        if not len(columns):
            return
        forest, inner = self.forest, np.flatnonzero(self.forest.children[:, 0] >= 0)
        ends = [self._with(columns, each[columns]) for each in (low, high)]
        moves = ~np.isclose(*ends, rtol=0, atol=0, equal_nan=True)  # type: ignore[call-overload]
        nodes = inner[moves.any(0)[forest.feature[inner]]]
        features = forest.feature[nodes]
        if forest.by_category[nodes].any() or np.isnan(ends[0][moves] + ends[1][moves]).any():
            raise Inexact("a column that it reads as categories or as missing is moved as a number")
        owners = moves.argmax(0)[features]
        first, last = (forest.goes_left(nodes, each[owners, features]) for each in ends)
        nodes, owners, first = (each[first != last] for each in (nodes, columns[owners], first))
        if not len(nodes):
            return
        keys = np.stack([forest.feature[nodes], forest.threshold[nodes]], 1)
        _, some, shared = np.unique(keys, return_index=True, return_inverse=True, axis=0)

        def as_at_low(values: Array) -> Array:
            return np.concatenate(
                [
                    forest.goes_left(
                        nodes[some[at]],
                        self._with(owners[some[at]], values[at])[
                            np.arange(len(at)), forest.feature[nodes[some[at]]]
                        ],
                    )
                    == first[some[at]]
                    for at in np.array_split(np.arange(len(some)), 1 + len(some) // _MOST_ROWS)
                ]
            )

        self.cut[nodes] = _last(as_at_low, low[owners[some]], high[owners[some]])[shared.ravel()]
        self.number[nodes] = owners
        self.children[nodes[~first]] = self.children[nodes[~first], ::-1]

    def _categories(self, index: int, group: slice) -> None:
        forest, places = self.forest, np.arange(group.start, group.stop)
        rows = np.tile(self.template, (len(places), 1))
        rows[:, group] = np.eye(len(places))
        matrix = self.matrix(rows)
        moves = ~np.asarray(np.isclose(matrix, matrix[:1], rtol=0, atol=0, equal_nan=True).all(0))
        inner = np.flatnonzero(forest.children[:, 0] >= 0)
        nodes = inner[moves[forest.feature[inner]]]
        lefts = np.stack([forest.goes_left(nodes, row[forest.feature[nodes]]) for row in matrix], 1)
        self.group[nodes] = index
        self.left_for |= {int(n): places[left] for n, left in zip(nodes, lefts, strict=True)}


def _check_steps(model: Estimator) -> None:
    """Each feature must follow from one column, and rise or fall with it if that is a number."""
    for step in transformers(model.steps):
        kind = type(step)
        fills = kind is impute.SimpleImputer and step.missing_values != step.missing_values
        passes = kind is preprocessing.FunctionTransformer and step.func is None
        encodes = kind in (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder)
        if encodes and hasattr(model.form, "categories"):
            names = getattr(step, "feature_names_in_", None)
            named = names is not None and {*names} <= model.form.categories.keys()
            encodes = named or all(each.dtype == object for each in step.categories_)
        if not (fills or passes or encodes or kind in _MONOTONE):
            raise Inexact(f"the solver can't follow its {kind.__name__}")


def _last(holds: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """The largest floats for which `holds`, as it does at `low` and doesn't at `high`."""
    whole = np.dtype(f"i{low.itemsize}")

    def ordered(bits: Array) -> Array:
        """From a float's bits to its rank among all floats, and back."""
        return np.where(bits < 0, np.iinfo(whole).min - bits, bits)

    below, above = ordered(low.view(whole)), ordered(high.view(whole))
    while (below + 1 < above).any():
        middle = (below >> 1) + (above >> 1) + (below & above & 1)
        kept = holds(ordered(middle).view(low.dtype))
        below, above = np.where(kept, middle, below), np.where(kept, above, middle)
    return ordered(below).view(low.dtype)
