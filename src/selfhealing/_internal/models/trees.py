"""The trees of scikit-learn, XGBoost and LightGBM in one form, with each library's own rules."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import ensemble, tree

from selfhealing._internal.models.categories import xgboost_categories
from selfhealing._internal.models.estimators import booster_of, library_of

Array = np.ndarray[Any, Any]
_LIGHTGBM_ZERO = float(np.float32(1e-35))
"""LightGBM reads a value up to this in size as 0, in a dense matrix or where 0 is missing."""
_SINGLE_ROUNDING, _DOUBLE_ROUNDING = 1e-6, 1e-9
"""What a sum of leaves may be off by, as a share of its size, in float32 and in float64."""


@dataclass
class Tree:
    """Arrays over its nodes, the root first. A value goes left if it is at most the threshold."""

    feature: Array
    threshold: Array
    children: Array
    """(nodes, 2): left and right, or −1 in a leaf."""
    missing_left: Array
    value: Array
    """(nodes, outputs): what a leaf adds to the model's scores."""
    categories: dict[int, Array] = field(default_factory=dict)
    """For nodes that split by category: the codes that go left."""


@dataclass(frozen=True)
class Blanks:
    """Numbers that a library takes for missing, as XGBoost takes the zeros of a sparse matrix."""

    numbers: tuple[float, ...] = ()
    among: Callable[[Any, Array], Array] | None = None
    """From the features and their values, which of those values it takes for missing."""


class Forest:
    """All nodes of a model whose scores are a constant plus the sum of its trees' leaves."""

    def __init__(
        self,
        trees: list[Tree],
        numbers: Callable[[Any], Array],
        unit: float | None = None,
        blanks: Blanks | None = None,
        rounding: float = _DOUBLE_ROUNDING,
    ) -> None:
        """`numbers` rounds features as the library does. `unit` is one tree's whole vote."""
        self.numbers, self.unit, self.rounding = numbers, unit, rounding
        self.blanks = blanks or Blanks()
        self.roots = np.cumsum([0, *(len(each.feature) for each in trees[:-1])])
        placed = list(zip(trees, self.roots.tolist(), strict=True))
        self.children = np.vstack(
            [np.where(t.children < 0, -1, t.children + at) for t, at in placed]
        )
        self.feature = np.concatenate([each.feature for each in trees])
        self.threshold = np.concatenate([each.threshold for each in trees])
        self.missing_left = np.concatenate([each.missing_left for each in trees]).astype(bool)
        self.value = np.vstack([each.value for each in trees])
        self.categories = {at + n: codes for t, at in placed for n, codes in t.categories.items()}
        self.by_category = np.isin(np.arange(len(self.feature)), list(self.categories))

    def matrix(self, features: Any) -> Array:
        """Return the values that the library compares, with NaN for those it takes for missing."""
        values, among = self.numbers(features), self.blanks.among
        return values if among is None else np.where(among(features, values), np.nan, values)

    def goes_left(self, nodes: Array, values: Array) -> Array:
        left = values <= self.threshold[nodes]
        for at in np.flatnonzero(self.by_category[nodes]):
            left[at] = np.trunc(values[at]) in self.categories[nodes[at]]
        return np.where(np.isnan(values), self.missing_left[nodes], left)

    def sums(self, matrix: Array) -> Array:
        """(rows, outputs): the sum of the leaves that each row reaches."""
        nodes = np.tile(self.roots, len(matrix))
        rows = np.repeat(np.arange(len(matrix)), len(self.roots))
        while len(going := np.flatnonzero(self.children[nodes, 0] >= 0)):
            at = nodes[going]
            left = self.goes_left(at, matrix[rows[going], self.feature[at]])
            nodes[going] = self.children[at, 1 - left]
        found: Array = self.value[nodes].reshape(len(matrix), len(self.roots), -1).sum(1)
        return found


def forest_of(model: Any, classes: int | None, example: Any) -> Forest | None:
    """Read the trees of `model`, or return None if it is no sum of trees that is known here.

    A regressor has no `classes`. `example` is some features, in the form that the model is given.
    """
    if (library := library_of(model)) == "xgboost":
        return _xgboost(model, classes, sparse.issparse(example))
    reader = {"sklearn": _sklearn, "lightgbm": _lightgbm}.get(library)
    return reader(model, classes) if reader else None


def _dense(features: Any, dtype: type = np.float32) -> Array:
    """As float64, after rounding to the type that the library compares in."""
    if isinstance(features, pd.DataFrame):
        features = features.apply(_codes).to_numpy(float, na_value=np.nan)
    found = features.toarray() if hasattr(features, "toarray") else features
    return np.asarray(found, dtype).astype(float)


def _codes(cells: Any) -> Any:
    return cells.cat.codes.where(cells.notna()) if cells.dtype == "category" else cells


def _recoded(frame: pd.DataFrame, categories: Mapping[Any, Any]) -> pd.DataFrame:
    """Return `frame` with the codes that its categories had in training."""
    frame = frame.copy()
    for name, known in categories.items():
        if known is not None and frame[name].dtype == "category":
            frame[name] = frame[name].cat.set_categories(known)
    return frame


def _to_output(values: Any, output: int, outputs: int, classes: int | None) -> Array:
    """A boosted tree's leaves. With two classes, one score is class 1's lead."""
    column = np.eye(classes or outputs)[1 if classes and outputs == 1 else output]
    return np.outer(values, column)


def _plain(model: Any, value: Array, features: Array | None = None) -> Tree:
    own = model.tree_
    feature = own.feature if features is None else features[own.feature.clip(0)]
    children = np.stack([own.children_left, own.children_right], 1)
    return Tree(feature, own.threshold, children, own.missing_go_to_left, value)


def _sklearn(model: Any, classes: int | None) -> Forest | None:
    if hasattr(model, "_predictors"):
        return _histogram(model, classes)
    if isinstance(model, ensemble.GradientBoostingClassifier | ensemble.GradientBoostingRegressor):
        rate, outputs = model.learning_rate, model.estimators_.shape[1]
        trees = [
            _plain(each, _to_output(rate * each.tree_.value[:, 0, 0], output, outputs, classes))
            for (_, output), each in np.ndenumerate(model.estimators_)
        ]
        return Forest(trees, _dense) if model.init in (None, "zero") else None
    members = list(getattr(model, "estimators_", [model]))
    if not all(isinstance(each, tree.BaseDecisionTree) for each in members):
        return None
    if isinstance(model, ensemble.AdaBoostClassifier) and classes:
        votes = np.where(np.eye(classes), 1, -1 / (classes - 1)) / model.estimator_weights_.sum()
        pairs = zip(members, model.estimator_weights_, strict=False)
        return Forest(
            [_plain(t, w * votes[t.tree_.value[:, 0].argmax(1)]) for t, w in pairs], _dense
        )
    if not type(model).__module__.startswith(
        ("sklearn.tree", "sklearn.ensemble._forest", "sklearn.ensemble._bagging")
    ):
        return None
    subsets, trees = getattr(model, "estimators_features_", [None] * len(members)), []
    for each, subset in zip(members, subsets, strict=True):
        value = each.tree_.value[:, 0] if classes else each.tree_.value[:, :, 0]
        if classes and value.shape[1] != classes:  # a bagged tree may not have seen every class
            value = value @ np.eye(classes)[each.classes_.astype(int)]
        trees.append(_plain(each, value / len(members), subset))
    return Forest(trees, _dense, 1 / len(members) if classes else None)


def _histogram(model: Any, classes: int | None) -> Forest:
    trees = []
    for predictors in model._predictors:
        for output, each in enumerate(predictors):
            nodes = each.nodes
            children = np.stack([nodes["left"], nodes["right"]], 1).astype(int)
            children[nodes["is_leaf"] > 0] = -1
            bits = np.unpackbits(each.raw_left_cat_bitsets.view(np.uint8), 1, bitorder="little")
            sets = {
                int(at): np.flatnonzero(bits[nodes["bitset_idx"][at]])
                for at in np.flatnonzero(nodes["is_categorical"])
            }
            value = _to_output(nodes["value"], output, len(predictors), classes)
            given = nodes["feature_idx"], nodes["num_threshold"], children
            trees.append(Tree(*given, nodes["missing_go_to_left"], value, sets))
    return Forest(trees, lambda rows: _dense(model._preprocess_X(rows, reset=False), float))


def _xgboost(model: Any, classes: int | None, sparse_input: bool) -> Forest | None:
    booster = booster_of(model)
    categories = xgboost_categories(booster)
    if booster is not model and hasattr(model, "best_iteration"):
        booster = booster[: model.best_iteration + 1]
    dumped = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    own, missing = dumped.get("gbtree", dumped)["model"], getattr(model, "missing", None)
    if not own.get("trees"):
        return None
    trees, weights = [], dumped.get("weight_drop") or [1] * len(own["trees"])
    for each, output, weight in zip(own["trees"], own["tree_info"], weights, strict=True):
        conditions = np.array(each["split_conditions"], np.float32)
        value = _to_output(
            weight * conditions.astype(float), output, 1 + max(own["tree_info"]), classes
        )
        children = np.array([each["left_children"], each["right_children"]]).T
        missing_left, sets = np.array(each["default_left"], bool), {}
        spans = (each[f"categories_{key}"] for key in ("nodes", "segments", "sizes"))
        for node, start, size in zip(*spans, strict=True):  # these go right, so sides are swapped
            sets[node] = np.array(each["categories"][start : start + size])
            children[node], missing_left[node] = children[node, ::-1].copy(), ~missing_left[node]
        below = np.nextafter(conditions, np.float32(-np.inf)).astype(float)  # it compares with <
        trees.append(
            Tree(np.array(each["split_indices"]), below, children, missing_left, value, sets)
        )

    def numbers(features: Any) -> Array:
        if isinstance(features, pd.DataFrame):
            features = _recoded(features, dict(zip(features, categories, strict=True)))
        return _dense(features)

    marker = [] if pd.isna(missing) else [float(np.float32(missing))]

    def among(features: Any, values: Array) -> Array:
        blank = np.full(values.shape, sparse_input)
        if sparse_input:  # what a sparse matrix doesn't store counts as missing
            stored = features.tocoo()
            blank[stored.row, stored.col] = False
        blank |= np.isin(values, marker)
        return blank

    blank_numbers = tuple({*marker, 0.0} if sparse_input else marker)
    blanks = Blanks(blank_numbers, among) if blank_numbers else None
    return Forest(trees, numbers, None, blanks, _SINGLE_ROUNDING)


def _lightgbm(model: Any, classes: int | None) -> Forest | None:
    booster = booster_of(model)
    dumped, trees = booster.dump_model(), []
    zero_is_missing = np.zeros(booster.num_feature(), bool)
    outputs = dumped["num_tree_per_iteration"]
    for number, info in enumerate(dumped["tree_info"]):
        nodes = list(_nodes(info["tree_structure"]))
        if any("leaf_coeff" in node for node in nodes):
            return None
        place = {id(node): at for at, node in enumerate(nodes)}
        sides = [
            [place.get(id(n.get(s)), -1) for s in ("left_child", "right_child")] for n in nodes
        ]
        sets = {
            at: np.array(str(node["threshold"]).split("||"), int)
            for at, node in enumerate(nodes)
            if node.get("decision_type") == "=="
        }
        cuts = np.array(
            [0 if at in sets else n.get("threshold", 0) for at, n in enumerate(nodes)], float
        )
        # Where it saw no missing value in training, it reads one as 0.
        missing_left = [
            at not in sets
            and (n["default_left"] if n.get("missing_type", "None") != "None" else cuts[at] >= 0)
            for at, n in enumerate(nodes)
        ]
        value = _to_output(
            [n.get("leaf_value", 0) for n in nodes], number % outputs, outputs, classes
        )
        features = np.array([node.get("split_feature", 0) for node in nodes])
        for at, node in enumerate(nodes):
            zero_is_missing[features[at]] |= node.get("missing_type") == "Zero" and at not in sets
        trees.append(Tree(features, cuts, np.array(sides), np.array(missing_left), value, sets))

    def numbers(features: Any) -> Array:
        if isinstance(features, pd.DataFrame):
            names, known = features.select_dtypes("category"), booster.pandas_categorical or ()
            features = _recoded(features, dict(zip(names, known, strict=False)))
        values = _dense(features, float)
        rounded = zero_is_missing | (not sparse.issparse(features))
        return np.where((np.abs(values) <= _LIGHTGBM_ZERO) & rounded, 0, values)

    blanks = Blanks((0.0,), lambda _features, values: (values == 0) & zero_is_missing)
    return Forest(trees, numbers, None, blanks if zero_is_missing.any() else None)


def _nodes(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    waiting = [node]
    while waiting:
        yield (node := waiting.pop())
        waiting += [node[side] for side in ("left_child", "right_child") if side in node]
