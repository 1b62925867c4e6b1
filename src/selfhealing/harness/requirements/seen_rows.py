"""Recognising, from its residuals alone, the rows that a frozen estimator was fitted on.

On new rows, whatever the model, residuals are at least as unbalanced along any feature as chance
makes them, and neighbours' residuals agree, as they share the model's error. Fitting reverses both.
An estimator that has barely fitted its rows shows neither sign, and flatters them little.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, stats
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

_FALSE_ALARM = 2e-4
"""For each of the five tests."""
_MOST_FEATURES, _FEW_FEATURES, _ROWS_PER_FEATURE, _BINS = 200, 12, 20, 8
_NEIGHBOURS, _MOST_PRODUCTS = 5, 5e9
_FEWEST_ROWS = 100
_NOISY, _FEW_ERRORS = 0.15, 0.01
"""Where that share of neighbours differ in class, so few errors are a sign of memory."""


def looks_fitted_on(scores: Tensor, targets: Tensor, features: Any) -> bool:
    """`scores` are logits or amounts, and `features` a dense or a sparse matrix, or None."""
    if len(targets) < _FEWEST_ROWS:
        return False
    if classifies := scores.shape[1] > 1:
        commonest = int(targets.mode().values)
        residuals = ((targets == commonest).double() - scores.softmax(1)[:, commonest]).numpy()
        flawless = np.abs(residuals).max() < 1e-4
    else:
        residuals = (targets - scores[:, 0]).numpy()
        flawless = np.abs(residuals).max() <= 1e-6 * float(targets.std())
    if features is None or (flawless and not classifies):
        return bool(flawless)
    first, second = _neighbours(features)
    products = residuals[first] * residuals[second]
    if products.sum() < stats.norm.ppf(_FALSE_ALARM) * np.linalg.norm(products):
        return True
    noisy = classifies and (targets[first] != targets[second]).double().mean() > _NOISY
    if noisy and (scores.argmax(1) != targets).double().mean() < _FEW_ERRORS:
        return bool(flawless or products.sum() < 0)
    most = min(_MOST_FEATURES, len(targets) // _ROWS_PER_FEATURE)
    matrix = sparse.csc_array(features)
    matrix = matrix[:, np.argsort(-np.diff(matrix.indptr), kind="stable")[:most]]
    steps = sparse.hstack([_steps(matrix[:, [at]]) for at in range(matrix.shape[1])], "csc")
    sets = (matrix[:, :0], matrix[:, :_FEW_FEATURES], matrix, steps[:, :most])
    return any(_too_balanced(residuals, each) for each in sets)


def _neighbours(features: Any) -> NDArray[np.intp]:
    """The two ends of each edge from a row to its nearest, for as many rows as is quick."""
    count = min(features.shape[0], max(_FEWEST_ROWS, int(_MOST_PRODUCTS / features.size)))
    index = NearestNeighbors(n_neighbors=_NEIGHBOURS + 1, algorithm="brute").fit(features)
    near = index.kneighbors(features[:count], return_distance=False)
    edges = np.sort(np.c_[np.arange(count).repeat(_NEIGHBOURS + 1), near.ravel()])
    return np.unique(edges[edges[:, 0] < edges[:, 1]], axis=0).T


def _steps(column: Any) -> Any:
    """Whether a feature lies over each of its quantiles: what a tree's splits can balance."""
    values = column.toarray()
    edges = np.unique(np.quantile(values, np.arange(1, _BINS) / _BINS))
    return sparse.csc_array(values > edges, dtype=float)


def _too_balanced(residuals: NDArray[np.float64], features: Any) -> bool:
    """Whether the score statistic is too small for χ², which is the least that new rows give."""
    constant = sparse.csc_array(np.ones((len(residuals), 1)))
    terms: Any = sparse.hstack([constant, features]).multiply(residuals[:, None])
    sums, products = np.asarray(terms.sum(0)).ravel(), (terms.T @ terms).toarray()
    solution, _, rank, _ = np.linalg.lstsq(products, sums, rcond=1e-10)
    return bool(stats.chi2.cdf(sums @ solution, rank) < _FALSE_ALARM)
