"""Telling rows that were copied, as by oversampling, from rows that are equal by chance."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

_MOST_COLUMNS = 64
_UNLIKELY = 1e-4
"""A row is rare if chance would put fewer twins than this in the table."""
_BEYOND_CHANCE = 1e-12
"""For one row's twins. It is so small because columns are taken to be independent, and aren't."""
_COPIED_SHARE = 0.1
"""Where over this share of the rare rows are repeats, so are the common ones taken to be."""


def originals(table: pd.DataFrame) -> NDArray[np.intp]:
    """For each row, the position of the first row that it is a copy of, or else its own.

    A table of a few categories is full of equal rows that are different people, and to merge those
    would change the population. So rows are copies only where chance can't explain them.
    """
    size = len(table)
    hashes = pd.util.hash_pandas_object(table, index=False).to_numpy()
    _, first, kinds, counts = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    if len(first) == size:
        return np.arange(size)
    twins = np.full(len(first), float(size))
    for _, cells in table.iloc[first].items():
        codes = pd.factorize(cells, use_na_sentinel=False)[0]
        twins *= np.maximum(np.bincount(codes)[codes] - 1, len(first) ** -3.0) / len(first)
    rare = twins < _UNLIKELY
    if (counts[rare] - 1).sum() > _COPIED_SHARE * counts[rare].sum():
        return first[kinds]
    copied = rare & (twins.clip(max=1) ** (counts - 1) < _BEYOND_CHANCE)
    return np.where(copied[kinds], first[kinds], np.arange(size))


def as_few_columns(matrix: Any) -> NDArray[np.float64]:
    """A dense or sparse matrix, with its columns mixed into so few that `originals` stays quick."""
    width = matrix.shape[1]
    places, factors = np.arange(width), np.random.default_rng(0).uniform(1, 2, width)
    mixed: Any = matrix @ sparse.csr_array((factors, (places, places % _MOST_COLUMNS)))
    return np.asarray(mixed if isinstance(mixed, np.ndarray) else mixed.toarray())
