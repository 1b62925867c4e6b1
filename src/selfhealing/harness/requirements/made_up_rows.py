"""Rows that an estimator can score, and that are nobody's.

Numbers and dates are drawn from a range whose ends are rounded. A category or a word is used only
if several people share it. A column that the estimator ignores is left blank.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from scipy import sparse

from selfhealing._internal.tables.disclosure import fewest_holders, rounded

ROWS = 64
_RANGE = (0.1, 0.9)
"""The quantiles between which numbers are drawn, so that a logarithm or a root can take them."""
_CODED_SHARE = 0.5
"""A column holds categories or codes if shared values fill this share of it."""
_MOST_WORDS, _WORDS_PER_TEXT = 200, 12
_Column: TypeAlias = "pd.Series[Any]"


def made_up_frame(
    sample: pd.DataFrame, ignored: Collection[str], texts: bool, accepts: Callable[[Any], bool]
) -> pd.DataFrame:
    """Make up rows like `sample`, which has one row for each person.

    A column can be made up in several ways. If the estimator refuses the first, each is tried among
    real cells of the other columns, and the first that it `accepts` is kept.
    """
    random = np.random.default_rng(0)
    choices = {
        name: [_blank(cells)] if name in ignored else _choices(cells, texts, random)
        for name, cells in sample.items()
    }
    frame = pd.DataFrame({name: columns[0] for name, columns in choices.items()})
    if accepts(frame):
        return frame
    real = sample.iloc[np.arange(ROWS) % len(sample)].reset_index(drop=True)
    for name, columns in choices.items():
        if len(columns) > 1:
            accepted = (cells for cells in columns if accepts(real.assign(**{str(name): cells})))
            frame[name] = next(accepted, columns[0])
    return frame


def made_up_matrix(sample: Any) -> Any:
    """Make up sparse rows, with a cell in each column about as often as `sample` has one."""
    random, columns = np.random.default_rng(0), sparse.csc_array(sample)
    counts = np.diff(columns.indptr)
    shared = np.flatnonzero(counts >= fewest_holders(sample.shape[0]))
    means = np.asarray(columns.sum(0)).ravel()[shared] / counts[shared]
    sizes = np.array([rounded(mean, abs(mean), digits=1) for mean in means])
    rows, places = np.nonzero(random.random((ROWS, len(shared))) < counts[shared] / sample.shape[0])
    whole = (columns.data % 1 == 0).all()
    values = sizes[places] * (1 if whole else random.uniform(0.5, 1.5, len(places)))
    return sparse.csr_array((values, (rows, shared[places])), (ROWS, sample.shape[1]))


def _choices(cells: _Column, texts: bool, random: np.random.Generator) -> list[_Column]:
    """List the ways to make up a column, the likeliest to suit first."""
    known = cells.dropna()
    if known.empty:
        return [pd.Series([None] * ROWS).astype(cells.dtype)]
    invented = _invented(known, random)
    shared = known[:0] if texts else _shared(known, fewest_holders(len(cells)))
    if shared.empty:
        return [invented]
    drawn = shared.iloc[random.integers(len(shared), size=ROWS)].reset_index(drop=True)
    if isinstance(drawn.dtype, pd.CategoricalDtype):  # the type itself lists every value
        drawn = drawn.cat.remove_unused_categories()
    return [drawn, invented] if len(shared) >= _CODED_SHARE * len(known) else [invented, drawn]


def _shared(known: _Column, holders: int) -> _Column:
    try:
        codes = pd.factorize(known)[0]
    except TypeError:  # the cells are lists or the like
        return known[:0]
    return known[np.bincount(codes)[codes] >= holders]


def _invented(known: _Column, random: np.random.Generator) -> _Column:
    kind = infer_dtype(known)
    if kind == "boolean":
        return pd.Series(random.random(ROWS) < 0.5).astype(known.dtype)
    if kind in ("integer", "floating", "mixed-integer-float", "decimal"):
        numbers = pd.Series(_numbers(known.to_numpy(np.float64), random))
        return numbers.astype(known.dtype if known.dtype != object else np.float64)
    if kind in ("datetime64", "datetime", "date"):
        times = pd.to_datetime(known, utc=True)
        days = _numbers((times - pd.Timestamp(0, tz="UTC")).dt.days.to_numpy(np.float64), random)
        dates = pd.Series(pd.to_datetime(days, unit="D"))
        return dates.dt.tz_localize("UTC") if isinstance(known.dtype, pd.DatetimeTZDtype) else dates
    if kind in ("timedelta64", "timedelta"):
        seconds = pd.to_timedelta(known).dt.total_seconds().to_numpy()
        return pd.Series(pd.to_timedelta(_numbers(seconds, random), unit="s"))
    return _typed_like(known, _texts([str(cell) for cell in known], random))


def _numbers(values: Any, random: np.random.Generator) -> Any:
    """Draw numbers from the middle of the range of `values`, whole ones if those all are."""
    finite = values[np.isfinite(values)]
    low, high = np.quantile(finite, _RANGE) if len(finite) else (0.0, 0.0)
    spread = (high - low) or abs(high)
    drawn = random.uniform(rounded(low, spread), rounded(high, spread), ROWS)
    return drawn.round() if (finite % 1 == 0).all() else drawn


def _texts(texts: list[str], random: np.random.Generator) -> list[str]:
    """Jumble the commonest words or, in a script without spaces, the commonest letters."""
    holders = fewest_holders(len(texts))
    for pattern, joiner in ((r"[^\W\d]+", " "), (r"[^\W\d]", "")):
        counts = Counter(word for text in {*texts} for word in {*re.findall(pattern, text)})
        shared = sorted((-count, word) for word, count in counts.items() if count >= holders)
        if words := [word for _, word in shared[:_MOST_WORDS]]:
            return [joiner.join(random.choice(words, _WORDS_PER_TEXT)) for _ in range(ROWS)]
    return [""] * ROWS


def _blank(cells: _Column) -> _Column:
    if cells.dtype.kind in "biuf":
        return pd.Series(np.zeros(ROWS)).astype(cells.dtype)
    return _typed_like(cells, [""] * ROWS)


def _typed_like(cells: _Column, texts: list[str]) -> _Column:
    categorical = isinstance(cells.dtype, pd.CategoricalDtype)
    return pd.Series(texts, dtype="category" if categorical else str)
