"""Which input decides each split of a forest, and at which value.

A pipeline may scale, fill or encode each column first. So a cut is found by bisecting over the
inputs' own floating-point values, through the real preprocessing and the library's own rounding.

A node usually switches sides once, at its threshold. Where the library takes some number for a
missing one, the node may switch twice more: on reaching that number, and on leaving it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import sklearn  # which loads each of its parts on first use, so a torch model needs none
import torch
from sklearn import preprocessing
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
"""The preprocessing steps whose output rises or falls with each column on its own."""
_MOST_ROWS = 4096
"""The most rows that are preprocessed at once."""


class Inexact(Exception):
    """The solver doesn't apply. The message says why."""


class Cuts:
    """The column and the values at which each node of a forest changes sides.

    A column here is one number that may move, or one group of categories.
    """

    def __init__(self, model: Estimator, forest: Forest, region: Region) -> None:
        _check_steps(model)
        self.forest, self.model = forest, model
        table = model.form
        self.groups: list[slice] = list(region.category_groups)
        low, high = (corner.cpu().numpy() for corner in region.corners)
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
        self._cut_numbers(np.flatnonzero(free), low.min(0), high.max(0))
        for index, group in enumerate(self.groups):
            self._cut_categories(index, group)

    def matrix(self, rows: Array | Tensor) -> Array:
        """Return the values that the trees compare, for some inputs."""
        parts = torch.as_tensor(rows).split(_MOST_ROWS)
        return np.vstack([self.forest.matrix(self.model.features(part)) for part in parts])

    def _features_with(self, columns: Array, values: Array) -> Any:
        """Return the features of one row for each of `columns`, in which it has its value."""
        rows = np.tile(self.template, (len(columns), 1))
        rows[np.arange(len(columns)), columns] = values
        return self.model.features(torch.from_numpy(rows))

    def _feature_reader(
        self, read: Callable[[Any], Array], columns: Array, features: Array
    ) -> Callable[[Array], Array]:
        """Return the function from a value for each of `columns` to its own feature's value."""
        parts = np.array_split(np.arange(len(columns)), 1 + len(columns) // _MOST_ROWS)

        def feature_values(values: Array) -> Array:
            diagonals = []
            for part in parts:
                matrix = read(self._features_with(columns[part], values[part]))
                diagonals.append(matrix[np.arange(len(part)), features[part]])
            return np.concatenate(diagonals)

        return feature_values

    def _cut_numbers(self, columns: Array, low: Array, high: Array) -> None:
        """Find the nodes that the numeric `columns` decide, and where those change sides."""
        if not len(columns):
            return
        forest = self.forest
        inner = np.flatnonzero(forest.children[:, 0] >= 0)
        ends = [forest.numbers(self._features_with(columns, end[columns])) for end in (low, high)]
        moves = ~np.isclose(*ends, rtol=0, atol=0, equal_nan=True)  # type: ignore[call-overload]
        nodes = inner[moves.any(0)[forest.feature[inner]]]
        if forest.by_category[nodes].any() or np.isnan(ends[0][moves] + ends[1][moves]).any():
            raise Inexact("a column that it reads as categories or as missing is moved as a number")
        if not len(nodes):
            return
        column_of_feature, all_features = moves.argmax(0), np.arange(moves.shape[1])
        at_low, at_high = (end[column_of_feature, all_features] for end in ends)
        features = forest.feature[nodes]
        self.number[nodes] = columns[column_of_feature[features]]
        left_at_low, left_at_high = (
            forest.goes_left(nodes, end[features]) for end in (at_low, at_high)
        )
        self.children[nodes[~left_at_low]] = self.children[nodes[~left_at_low], ::-1]
        switching = left_at_low != left_at_high
        self._cut_at_thresholds(nodes[switching], left_at_low[switching], low, high)
        for place, blank in enumerate(forest.blanks.numbers):
            reaches_blank = np.sign(at_low - blank) * np.sign(at_high - blank) <= 0
            missing_goes_elsewhere = forest.missing_left[nodes] != (
                blank <= forest.threshold[nodes]
            )
            affected = nodes[reaches_blank[features] & missing_goes_elsewhere]
            if len(affected):
                edges = self._blank_edges(affected, blank, np.sign(at_high - at_low), low, high)
                self.switches[affected, 1 + 2 * place : 3 + 2 * place] = edges

    def _cut_at_thresholds(self, nodes: Array, left_at_low: Array, low: Array, high: Array) -> None:
        """Find where each of `nodes` leaves the side that it takes at `low`."""
        if not len(nodes):
            return
        forest = self.forest
        keys = np.stack([forest.feature[nodes], forest.threshold[nodes]], 1)
        _, unique_index, inverse = np.unique(keys, return_index=True, return_inverse=True, axis=0)
        distinct = nodes[unique_index]
        columns = self.number[distinct]
        value_at = self._feature_reader(forest.numbers, columns, forest.feature[distinct])

        def as_at_low(values: Array) -> Array:
            return np.asarray(
                forest.goes_left(distinct, value_at(values)) == left_at_low[unique_index]
            )

        self.switches[nodes, 0] = _bisect_floats(as_at_low, low[columns], high[columns])[
            inverse.ravel()
        ]

    def _blank_edges(
        self, nodes: Array, blank: float, slopes: Array, low: Array, high: Array
    ) -> Array:
        """Return (nodes, 2): the last value before those that count as missing, and their last.

        They lie among the values whose feature is rounded to `blank`, and may be fewer: a sparse
        matrix stores a number that is too small for float32, and it is then a 0 like any other.
        """
        forest = self.forest
        features, unique_index, inverse = np.unique(
            forest.feature[nodes], return_index=True, return_inverse=True
        )
        # Both edges are searched at once: the first half of each array is for the lower one.
        features, columns = np.tile(features, 2), np.tile(self.number[nodes[unique_index]], 2)
        is_lower_edge = np.arange(len(features)) < len(unique_index)
        number_at = self._feature_reader(forest.numbers, columns, features)
        compared_at = self._feature_reader(forest.matrix, columns, features)

        def not_past(values: Array) -> Array:
            excess = slopes[features] * (number_at(values) - blank)
            short: Array = np.where(is_lower_edge, excess < 0, excess <= 0)
            return short

        before, upto = np.split(
            _bisect_floats(not_past, _below(low[columns]), above(high[columns])), 2
        )
        inside = np.zeros_like(before).clip(above(before), upto)
        edges = _bisect_floats(
            lambda values: np.isnan(compared_at(values)) != is_lower_edge,
            np.r_[before, inside],
            np.r_[inside, above(upto)],
        )
        reached = np.isnan(compared_at(np.tile(inside, 2)))
        by_node: Array = np.where(reached, edges, np.inf).reshape(2, -1).T[inverse]
        return by_node

    def _cut_categories(self, index: int, group: slice) -> None:
        """Find the nodes that one group of categories decides, and how each divides the group."""
        forest, count = self.forest, group.stop - group.start
        rows = np.tile(self.template, (count, 1))
        rows[:, group] = np.eye(count)
        matrix = self.matrix(rows)
        moves = ~np.asarray(np.isclose(matrix, matrix[:1], rtol=0, atol=0, equal_nan=True).all(0))
        inner = np.flatnonzero(forest.children[:, 0] >= 0)
        nodes = inner[moves[forest.feature[inner]]]
        if not len(nodes):
            return
        lefts = np.stack([forest.goes_left(nodes, row[forest.feature[nodes]]) for row in matrix], 1)
        _, unique_index, inverse = np.unique(
            np.packbits(lefts, 1), return_index=True, return_inverse=True, axis=0
        )
        self.partition[nodes] = len(self.opens_left) + inverse.ravel()
        opens_left = np.zeros((len(unique_index), len(self.template)), bool)
        opens_left[:, group] = lefts[unique_index]
        self.opens_left = np.vstack([self.opens_left, opens_left])
        self.group_of = np.append(self.group_of, np.full(len(unique_index), index))


def above(values: Array) -> Array:
    """Return the next larger floats of the same type."""
    return np.nextafter(values, values.dtype.type(np.inf))  # type: ignore[no-any-return]


def _below(values: Array) -> Array:
    return -above(-values)


def _check_steps(model: Estimator) -> None:
    """Raise `Inexact` unless the solver can follow every step of the preprocessing.

    Each feature must follow from one column, and rise or fall with it if that is a number.
    """
    for step in transformers(model.steps):
        kind = type(step)
        # Only NaN differs from itself.
        fills_nan = (
            kind is sklearn.impute.SimpleImputer and step.missing_values != step.missing_values
        )
        is_identity = kind is preprocessing.FunctionTransformer and step.func is None
        encodes = kind in (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder)
        if encodes and isinstance(model.form, RawTable):
            names = getattr(step, "feature_names_in_", None)
            named = names is not None and {*names} <= model.form.categories.keys()
            encodes = named or all(categories.dtype == object for categories in step.categories_)
        if not (fills_nan or is_identity or encodes or kind in _MONOTONE):
            raise Inexact(f"the solver can't follow its {kind.__name__}")


def _bisect_floats(holds: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Return the largest floats for which `holds`, as it does at `low` and doesn't at `high`."""
    integer_type = np.dtype(f"i{low.itemsize}")

    def ordered(bits: Array) -> Array:
        """Map a float's bits to its rank among all floats, or a rank back to the bits."""
        return np.where(bits < 0, np.iinfo(integer_type).min - bits, bits)

    lower, upper = ordered(low.view(integer_type)), ordered(high.view(integer_type))
    while (lower + 1 < upper).any():
        middle = (lower >> 1) + (upper >> 1) + (lower & upper & 1)  # the mean, without overflow
        kept = holds(ordered(middle).view(low.dtype))
        lower, upper = np.where(kept, middle, lower), np.where(kept, upper, middle)
    return ordered(lower).view(low.dtype)
