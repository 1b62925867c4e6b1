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
_SELDOM, _FEWEST_RARE, _RAREST_SHARE = 1e-2, 20, 0.1
"""Copies show among a table's rarest rows, if enough of those would so seldom have a twin."""
_HARMLESS = 1.1
"""The mean number of rows equal to a row, itself included. If those were all copies, intervals
would be under 5% too narrow."""


def originals(table: pd.DataFrame) -> NDArray[np.intp]:
    """For each row, the position of the first row that it is a copy of, or else its own.

    A table of a few categories is full of equal rows that are different people, and to merge those
    would change the population. So rows are copies only where chance can't explain them.
    """
    size, (first, kinds, counts) = len(table), _equal_rows(table)
    if len(first) == size:
        return np.arange(size)
    twins = _twins_by_chance(table.iloc[first], size)
    rare = twins < _UNLIKELY
    if (counts[rare] - 1).sum() > _COPIED_SHARE * counts[rare].sum():
        return first[kinds]
    copied = rare & (twins.clip(max=1) ** (counts - 1) < _BEYOND_CHANCE)
    return np.where(copied[kinds], first[kinds], np.arange(size))


def shows_copies(table: pd.DataFrame) -> bool:
    """Say whether the rows differ enough for their copies to be known.

    Where most rows are equal to others anyway, a hundred people look like twenty five times over.
    """
    distinct = table.iloc[np.unique(originals(table))]
    first, _, counts = _equal_rows(distinct)
    if counts @ counts <= _HARMLESS * len(distinct):
        return True
    twins = _twins_by_chance(distinct.iloc[first], len(distinct))
    rarest = twins.argsort()[: max(_FEWEST_RARE, int(_RAREST_SHARE * len(first)))]
    rare = rarest[twins[rarest] < _SELDOM]
    return len(rare) >= _FEWEST_RARE and bool((counts[rare] > 1).mean() <= _COPIED_SHARE)


def _equal_rows(table: pd.DataFrame) -> tuple[NDArray[np.intp], ...]:
    """Give the first row of each kind, each row's kind, and the number of rows of each kind."""
    hashes = pd.util.hash_pandas_object(table, index=False).to_numpy()
    return np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)[1:]


def _twins_by_chance(kinds: pd.DataFrame, size: int) -> NDArray[np.float64]:
    """Estimate each row's twins among `size` rows, if the columns were independent."""
    twins = np.full(len(kinds), float(size))
    for _, cells in kinds.items():
        codes = pd.factorize(cells, use_na_sentinel=False)[0]
        twins *= np.maximum(np.bincount(codes)[codes] - 1, len(kinds) ** -3.0) / len(kinds)
    return twins


def as_few_columns(matrix: Any) -> NDArray[np.float64]:
    """A dense or sparse matrix, with its columns mixed into so few that `originals` stays quick."""
    width = matrix.shape[1]
    places, factors = np.arange(width), np.random.default_rng(0).uniform(1, 2, width)
    mixed: Any = matrix @ sparse.csr_array((factors, (places, places % _MOST_COLUMNS)))
    return np.asarray(mixed if isinstance(mixed, np.ndarray) else mixed.toarray())
