"""Which input decides each split of a forest, and at which value.

A pipeline may scale, fill or encode each column first. So a cut is found by bisecting over the
inputs' own floating-point values, through the real preprocessing and the library's own rounding.

A node usually switches sides once, at its threshold. Where the library takes some number for a
missing one, the node may switch twice more: on reaching that number, and on leaving it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn import impute, preprocessing
from torch import Tensor

from selfhealing._internal.models.estimators import Estimator, transformers
from selfhealing._internal.models.trees import Array, Forest
from selfhealing._internal.tables.raw import RawTable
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
        self.groups: list[slice] = list(region.category_groups)
        low, high = (each.cpu().numpy() for each in region.corners)
        free: Array = np.asarray((low < high).any(0))
        for group in self.groups:
            free[group] = False
        self.marks: dict[int, int] = {}
        """For each number that may be missing, the feature that says whether it is."""
        if isinstance(table, RawTable):
            if any(free[table.places[name]].any() for name in table.categories):
                raise Inexact("its categories are moved as numbers")
            self.marks = {table.places[name].start: mark for name, mark in table.gaps.items()}
        self.template = region.centre[0].cpu().numpy().copy()
        self.template[list(self.marks.values())] = 0
        self.number = np.full(len(forest.feature), -1)
        """For each node, the number that decides it, or −1."""
        most_switches = 1 + 2 * len(forest.blanks.numbers)
        self.switches = np.full((len(forest.feature), most_switches), np.inf, low.dtype)
        """The node changes sides just above each of these values of that number, if finite."""
        self.children = forest.children.copy()
        """The first is the side that is taken up to the lowest switch."""
        self.partition = np.full(len(forest.feature), -1)
        """For each node that a group decides, its row of `opens_left`. Otherwise it is −1."""
        self.opens_left = np.zeros((0, len(self.template)), bool)
        """For each way to divide a group: the features of the categories that go left."""
        self.group_of = np.zeros(0, int)
        """For each way to divide a group: that group."""
        self._numbers(np.flatnonzero(free), low.min(0), high.max(0))
        for index, group in enumerate(self.groups):
            self._categories(index, group)

    def matrix(self, rows: Array | Tensor) -> Array:
        """The values that the trees compare, for some inputs."""
        parts = torch.as_tensor(rows).split(_MOST_ROWS)
        return np.vstack([self.forest.matrix(self.model.features(each)) for each in parts])

    def _features_with(self, columns: Array, values: Array) -> Any:
        """Return the features of one row for each of `columns`, in which it has its value."""
        rows = np.tile(self.template, (len(columns), 1))
        rows[np.arange(len(columns)), columns] = values
        return self.model.features(torch.from_numpy(rows))

    def _reader(
        self, read: Callable[[Any], Array], columns: Array, features: Array
    ) -> Callable[[Array], Array]:
        """Return the function from a value for each of `columns` to its own feature's value."""
        parts = np.array_split(np.arange(len(columns)), 1 + len(columns) // _MOST_ROWS)

        def feature_values(values: Array) -> Array:
            matrices = ((at, read(self._features_with(columns[at], values[at]))) for at in parts)
            return np.concatenate([each[np.arange(len(at)), features[at]] for at, each in matrices])

        return feature_values

    def _numbers(self, columns: Array, low: Array, high: Array) -> None:
        if not len(columns):
            return
        forest, inner = self.forest, np.flatnonzero(self.forest.children[:, 0] >= 0)
        ends = [forest.numbers(self._features_with(columns, end[columns])) for end in (low, high)]
        moves = ~np.isclose(*ends, rtol=0, atol=0, equal_nan=True)  # type: ignore[call-overload]
        nodes = inner[moves.any(0)[forest.feature[inner]]]
        if forest.by_category[nodes].any() or np.isnan(ends[0][moves] + ends[1][moves]).any():
            raise Inexact("a column that it reads as categories or as missing is moved as a number")
        if not len(nodes):
            return
        owners, every = moves.argmax(0), np.arange(moves.shape[1])
        at_low, at_high = (end[owners, every] for end in ends)
        features = forest.feature[nodes]
        self.number[nodes] = columns[owners[features]]
        first, last = (forest.goes_left(nodes, end[features]) for end in (at_low, at_high))
        self.children[nodes[~first]] = self.children[nodes[~first], ::-1]
        self._thresholds(nodes[first != last], first[first != last], low, high)
        for place, blank in enumerate(forest.blanks.numbers):
            passes = np.sign(at_low - blank) * np.sign(at_high - blank) <= 0
            differs = forest.missing_left[nodes] != (blank <= forest.threshold[nodes])
            if len(own := nodes[passes[features] & differs]):
                edges = self._blank_edges(own, blank, np.sign(at_high - at_low), low, high)
                self.switches[own, 1 + 2 * place : 3 + 2 * place] = edges

    def _thresholds(self, nodes: Array, first: Array, low: Array, high: Array) -> None:
        """Find where each of `nodes` leaves the side `first`, which it takes at `low`."""
        if not len(nodes):
            return
        forest = self.forest
        keys = np.stack([forest.feature[nodes], forest.threshold[nodes]], 1)
        _, some, shared = np.unique(keys, return_index=True, return_inverse=True, axis=0)
        distinct = nodes[some]
        columns = self.number[distinct]
        value_at = self._reader(forest.numbers, columns, forest.feature[distinct])

        def as_at_low(values: Array) -> Array:
            return np.asarray(forest.goes_left(distinct, value_at(values)) == first[some])

        self.switches[nodes, 0] = _last(as_at_low, low[columns], high[columns])[shared.ravel()]

    def _blank_edges(
        self, nodes: Array, blank: float, slopes: Array, low: Array, high: Array
    ) -> Array:
        """Return (nodes, 2): the last value before those that count as missing, and their last.

        They lie among the values whose feature is rounded to `blank`, and may be fewer: a sparse
        matrix stores a number that is too small for float32, and it is then a 0 like any other.
        """
        forest = self.forest
        features, some, shared = np.unique(forest.feature[nodes], True, True)
        # Both edges are searched at once: the first half of each array is for the lower one.
        features, columns = np.tile(features, 2), np.tile(self.number[nodes[some]], 2)
        lower = np.arange(len(features)) < len(some)
        number_at = self._reader(forest.numbers, columns, features)
        compared_at = self._reader(forest.matrix, columns, features)

        def not_past(values: Array) -> Array:
            excess = slopes[features] * (number_at(values) - blank)
            short: Array = np.where(lower, excess < 0, excess <= 0)
            return short

        before, upto = np.split(_last(not_past, _below(low[columns]), above(high[columns])), 2)
        inside = np.zeros_like(before).clip(above(before), upto)
        edges = _last(
            lambda values: np.isnan(compared_at(values)) != lower,
            np.r_[before, inside],
            np.r_[inside, above(upto)],
        )
        reached = np.isnan(compared_at(np.tile(inside, 2)))
        by_node: Array = np.where(reached, edges, np.inf).reshape(2, -1).T[shared]
        return by_node

    def _categories(self, index: int, group: slice) -> None:
        forest, count = self.forest, group.stop - group.start
        rows = np.tile(self.template, (count, 1))
        rows[:, group] = np.eye(count)
        matrix = self.matrix(rows)
        moves = ~np.asarray(np.isclose(matrix, matrix[:1], rtol=0, atol=0, equal_nan=True).all(0))
        inner = np.flatnonzero(forest.children[:, 0] >= 0)
        if not len(nodes := inner[moves[forest.feature[inner]]]):
            return
        lefts = np.stack([forest.goes_left(nodes, row[forest.feature[nodes]]) for row in matrix], 1)
        _, some, shared = np.unique(np.packbits(lefts, 1), True, True, axis=0)
        self.partition[nodes] = len(self.opens_left) + shared.ravel()
        opens_left = np.zeros((len(some), len(self.template)), bool)
        opens_left[:, group] = lefts[some]
        self.opens_left = np.vstack([self.opens_left, opens_left])
        self.group_of = np.append(self.group_of, np.full(len(some), index))


def above(values: Array) -> Array:
    """Return the next larger floats of the same type."""
    return np.nextafter(values, values.dtype.type(np.inf))  # type: ignore[no-any-return]


def _below(values: Array) -> Array:
    return -above(-values)


def _check_steps(model: Estimator) -> None:
    """Each feature must follow from one column, and rise or fall with it if that is a number."""
    for step in transformers(model.steps):
        kind = type(step)
        fills = kind is impute.SimpleImputer and step.missing_values != step.missing_values
        passes = kind is preprocessing.FunctionTransformer and step.func is None
        encodes = kind in (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder)
        if encodes and isinstance(model.form, RawTable):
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

    lower, upper = ordered(low.view(whole)), ordered(high.view(whole))
    while (lower + 1 < upper).any():
        middle = (lower >> 1) + (upper >> 1) + (lower & upper & 1)
        kept = holds(ordered(middle).view(low.dtype))
        lower, upper = np.where(kept, middle, lower), np.where(kept, upper, middle)
    return ordered(lower).view(low.dtype)
