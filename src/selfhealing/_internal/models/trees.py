"""The trees of scikit-learn, XGBoost and LightGBM in one form, with each library's own rules."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import sklearn  # which loads each of its parts on first use, so a torch model needs none
from scipy import sparse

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
        """Join the trees' nodes into one set of arrays.

        `numbers` rounds features as the library does. `unit` is one tree's whole vote.
        """
        self.numbers, self.unit, self.rounding = numbers, unit, rounding
        self.blanks = blanks or Blanks()
        self.roots = np.cumsum([0, *(len(tree.feature) for tree in trees[:-1])])
        rooted = list(zip(trees, self.roots.tolist(), strict=True))
        self.children = np.vstack(
            [np.where(tree.children < 0, -1, tree.children + root) for tree, root in rooted]
        )
        self.feature = np.concatenate([tree.feature for tree in trees])
        self.threshold = np.concatenate([tree.threshold for tree in trees])
        self.missing_left = np.concatenate([tree.missing_left for tree in trees]).astype(bool)
        self.value = np.vstack([tree.value for tree in trees])
        self.categories = {
            root + node: codes for tree, root in rooted for node, codes in tree.categories.items()
        }
        self.by_category = np.isin(np.arange(len(self.feature)), list(self.categories))

    def matrix(self, features: Any) -> Array:
        """Return the values that the library compares, with NaN for those it takes for missing."""
        values, among = self.numbers(features), self.blanks.among
        return values if among is None else np.where(among(features, values), np.nan, values)

    def goes_left(self, nodes: Array, values: Array) -> Array:
        """Return whether each value goes left at its node."""
        left = values <= self.threshold[nodes]
        for index in np.flatnonzero(self.by_category[nodes]):
            left[index] = np.trunc(values[index]) in self.categories[nodes[index]]
        return np.where(np.isnan(values), self.missing_left[nodes], left)

    def sums(self, matrix: Array) -> Array:
        """Return the sum of the leaves that each row reaches, as (rows, outputs)."""
        nodes = np.tile(self.roots, len(matrix))
        rows = np.repeat(np.arange(len(matrix)), len(self.roots))
        while len(descending := np.flatnonzero(self.children[nodes, 0] >= 0)):
            splits = nodes[descending]
            left = self.goes_left(splits, matrix[rows[descending], self.feature[splits]])
            nodes[descending] = self.children[splits, np.where(left, 0, 1)]
        sums: Array = self.value[nodes].reshape(len(matrix), len(self.roots), -1).sum(1)
        return sums


def forest_of(model: Any, classes: int | None, example: Any) -> Forest | None:
    """Read the trees of `model`, or return None if it is no sum of trees that is known here.

    A regressor has no `classes`. `example` is some features, in the form that the model is given.
    """
    library = library_of(model)
    if library == "xgboost":
        return _read_xgboost(model, classes, sparse.issparse(example))
    reader = {"sklearn": _read_sklearn, "lightgbm": _read_lightgbm}.get(library)
    return reader(model, classes) if reader else None


def _dense(features: Any, dtype: type = np.float32) -> Array:
    """Return the features as float64, after rounding to the type that the library compares in."""
    if isinstance(features, pd.DataFrame):
        features = features.apply(_codes).to_numpy(float, na_value=np.nan)
    dense = features.toarray() if hasattr(features, "toarray") else features
    return np.asarray(dense, dtype).astype(float)


def _codes(cells: Any) -> Any:
    """Return a categorical column's codes, with NaN where it is missing, or any other as it is."""
    return cells.cat.codes.where(cells.notna()) if cells.dtype == "category" else cells


def _recoded(frame: pd.DataFrame, categories: Mapping[Any, Any]) -> pd.DataFrame:
    """Return `frame` with the codes that its categories had in training."""
    frame = frame.copy()
    for name, known in categories.items():
        if known is not None and frame[name].dtype == "category":
            frame[name] = frame[name].cat.set_categories(known)
    return frame


def _leaf_scores(values: Any, output: int, outputs: int, classes: int | None) -> Array:
    """Put a boosted tree's leaf values in its output's column, with zeros in the others."""
    if classes and outputs == 1:  # with two classes, the one score is class 1's lead
        output = 1
    return np.outer(values, np.eye(classes or outputs)[output])


def _sklearn_tree(model: Any, value: Array, features: Array | None = None) -> Tree:
    """Read one tree of scikit-learn. `features` are the columns that a bagged tree was given."""
    nodes = model.tree_
    feature = nodes.feature if features is None else features[nodes.feature.clip(0)]
    children = np.stack([nodes.children_left, nodes.children_right], 1)
    return Tree(feature, nodes.threshold, children, nodes.missing_go_to_left, value)


def _read_sklearn(model: Any, classes: int | None) -> Forest | None:
    if hasattr(model, "_predictors"):
        return _read_histogram_boosting(model, classes)
    ensemble = sklearn.ensemble
    if isinstance(model, ensemble.GradientBoostingClassifier | ensemble.GradientBoostingRegressor):
        rate, outputs = model.learning_rate, model.estimators_.shape[1]
        trees = [
            _sklearn_tree(
                member, _leaf_scores(rate * member.tree_.value[:, 0, 0], output, outputs, classes)
            )
            for (_, output), member in np.ndenumerate(model.estimators_)
        ]
        return Forest(trees, _dense) if model.init in (None, "zero") else None
    members = list(getattr(model, "estimators_", [model]))
    if not all(isinstance(member, sklearn.tree.BaseDecisionTree) for member in members):
        return None
    if isinstance(model, ensemble.AdaBoostClassifier) and classes:
        votes = np.where(np.eye(classes), 1, -1 / (classes - 1)) / model.estimator_weights_.sum()
        pairs = zip(members, model.estimator_weights_, strict=False)
        trees = [
            _sklearn_tree(member, weight * votes[member.tree_.value[:, 0].argmax(1)])
            for member, weight in pairs
        ]
        return Forest(trees, _dense)
    if not type(model).__module__.startswith(
        ("sklearn.tree", "sklearn.ensemble._forest", "sklearn.ensemble._bagging")
    ):
        return None
    subsets, trees = getattr(model, "estimators_features_", [None] * len(members)), []
    for member, subset in zip(members, subsets, strict=True):
        value = member.tree_.value[:, 0] if classes else member.tree_.value[:, :, 0]
        if classes and value.shape[1] != classes:  # a bagged tree may not have seen every class
            value = value @ np.eye(classes)[member.classes_.astype(int)]
        trees.append(_sklearn_tree(member, value / len(members), subset))
    return Forest(trees, _dense, 1 / len(members) if classes else None)


def _read_histogram_boosting(model: Any, classes: int | None) -> Forest:
    trees = []
    for predictors in model._predictors:
        for output, predictor in enumerate(predictors):
            nodes = predictor.nodes
            children = np.stack([nodes["left"], nodes["right"]], 1).astype(int)
            children[nodes["is_leaf"] > 0] = -1
            bits = np.unpackbits(
                predictor.raw_left_cat_bitsets.view(np.uint8), 1, bitorder="little"
            )
            left_codes = {
                int(node): np.flatnonzero(bits[nodes["bitset_idx"][node]])
                for node in np.flatnonzero(nodes["is_categorical"])
            }
            value = _leaf_scores(nodes["value"], output, len(predictors), classes)
            feature, threshold = nodes["feature_idx"], nodes["num_threshold"]
            missing_left = nodes["missing_go_to_left"]
            trees.append(Tree(feature, threshold, children, missing_left, value, left_codes))
    return Forest(trees, lambda rows: _dense(model._preprocess_X(rows, reset=False), float))


def _read_xgboost(model: Any, classes: int | None, sparse_input: bool) -> Forest | None:
    booster = booster_of(model)
    categories = xgboost_categories(booster)
    if booster is not model and hasattr(model, "best_iteration"):
        booster = booster[: model.best_iteration + 1]
    dumped = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    dumped_model, missing = dumped.get("gbtree", dumped)["model"], getattr(model, "missing", None)
    if not dumped_model.get("trees"):
        return None
    trees, weights = [], dumped.get("weight_drop") or [1] * len(dumped_model["trees"])
    for tree, output, weight in zip(
        dumped_model["trees"], dumped_model["tree_info"], weights, strict=True
    ):
        conditions = np.array(tree["split_conditions"], np.float32)
        value = _leaf_scores(
            weight * conditions.astype(float), output, 1 + max(dumped_model["tree_info"]), classes
        )
        children = np.array([tree["left_children"], tree["right_children"]]).T
        missing_left, left_codes = np.array(tree["default_left"], bool), {}
        spans = (tree[f"categories_{key}"] for key in ("nodes", "segments", "sizes"))
        for node, start, size in zip(*spans, strict=True):  # these go right, so sides are swapped
            left_codes[node] = np.array(tree["categories"][start : start + size])
            children[node], missing_left[node] = children[node, ::-1].copy(), ~missing_left[node]
        thresholds = np.nextafter(conditions, np.float32(-np.inf)).astype(
            float
        )  # it compares with <
        trees.append(
            Tree(
                np.array(tree["split_indices"]),
                thresholds,
                children,
                missing_left,
                value,
                left_codes,
            )
        )

    def numbers(features: Any) -> Array:
        if isinstance(features, pd.DataFrame):
            features = _recoded(features, dict(zip(features, categories, strict=True)))
        return _dense(features)

    missing_markers = [] if pd.isna(missing) else [float(np.float32(missing))]

    def is_blank(features: Any, values: Array) -> Array:
        blank = np.full(values.shape, sparse_input)
        if sparse_input:  # what a sparse matrix doesn't store counts as missing
            stored = features.tocoo()
            blank[stored.row, stored.col] = False
        blank |= np.isin(values, missing_markers)
        return blank

    blank_numbers = tuple({*missing_markers, 0.0} if sparse_input else missing_markers)
    blanks = Blanks(blank_numbers, is_blank) if blank_numbers else None
    return Forest(trees, numbers, None, blanks, _SINGLE_ROUNDING)


def _read_lightgbm(model: Any, classes: int | None) -> Forest | None:
    booster = booster_of(model)
    dumped, trees = booster.dump_model(), []
    zero_is_missing = np.zeros(booster.num_feature(), bool)
    outputs = dumped["num_tree_per_iteration"]
    for number, info in enumerate(dumped["tree_info"]):
        nodes = list(_nodes(info["tree_structure"]))
        if any("leaf_coeff" in node for node in nodes):
            return None
        leaves = [node.get("leaf_value", 0) for node in nodes]
        tree = _lightgbm_tree(nodes, _leaf_scores(leaves, number % outputs, outputs, classes))
        for index, node in enumerate(nodes):
            if node.get("missing_type") == "Zero" and index not in tree.categories:
                zero_is_missing[tree.feature[index]] = True
        trees.append(tree)

    def numbers(features: Any) -> Array:
        if isinstance(features, pd.DataFrame):
            names, known = features.select_dtypes("category"), booster.pandas_categorical or ()
            features = _recoded(features, dict(zip(names, known, strict=False)))
        values = _dense(features, float)
        rounded = zero_is_missing | (not sparse.issparse(features))
        return np.where((np.abs(values) <= _LIGHTGBM_ZERO) & rounded, 0, values)

    blanks = Blanks((0.0,), lambda _features, values: (values == 0) & zero_is_missing)
    return Forest(trees, numbers, None, blanks if zero_is_missing.any() else None)


def _lightgbm_tree(nodes: list[dict[str, Any]], value: Array) -> Tree:
    """Read one tree from the nodes of LightGBM's dump, the root first."""
    index_of = {id(node): index for index, node in enumerate(nodes)}
    children = [
        [index_of.get(id(node.get(side)), -1) for side in ("left_child", "right_child")]
        for node in nodes
    ]
    thresholds, missing_left = np.zeros(len(nodes)), np.zeros(len(nodes), bool)
    left_codes = {}
    for index, node in enumerate(nodes):
        if node.get("decision_type") == "==":
            left_codes[index] = np.array(str(node["threshold"]).split("||"), int)
            continue
        thresholds[index] = node.get("threshold", 0)
        if node.get("missing_type", "None") == "None":
            # Where it saw no missing value in training, it reads one as 0.
            missing_left[index] = thresholds[index] >= 0
        else:
            missing_left[index] = node["default_left"]
    features = np.array([node.get("split_feature", 0) for node in nodes])
    return Tree(features, thresholds, np.array(children), missing_left, value, left_codes)


def _nodes(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield all nodes of a tree in LightGBM's dump, the root first."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        yield node
        waiting += [node[side] for side in ("left_child", "right_child") if side in node]
