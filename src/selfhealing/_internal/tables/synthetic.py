"""Noticing rows that were made from others: between two, as by SMOTE, or by adding noise to one.

Each of a sample of rows is set against its nearest rows of the same class. It counts as made if it
lies nearer to one of them, or to the line between two, than chance and rounding can explain.

Rounding, as of a frame of whole numbers, leaves too little evidence in any one row. It can still
show as far more rows near such lines in one class than in another. Rows with fewer than two finely
measured columns show no sign at all.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.neighbors import NearestNeighbors

Array = NDArray[np.float64]
_ROWS_TESTED, _ROUNDED_TESTED, _MOST_TESTED = 100, 300, 1000
"""Of each class, for the plain sign and for the fainter one of rounded rows, and in all."""
_NEIGHBOURS, _FEWEST_NEIGHBOURS = 48, 10
_MOST_SCANNED = 10_000
"""Rows enough to show how finely a column is measured."""
_FEWEST_VALUES = 10
"""A column with fewer values holds codes or categories, which oversamplers copy."""
_CHANCE = 0.01
"""A row counts as made if chance would place it so less often than this."""
_FEWEST_MADE, _SHARE_MADE = 5, 0.08
"""Of a class's tested rows. Fewer could be chance, and would hardly move a rate."""
_WIDE = 0.2
"""A neighbourhood has a direction if it spreads this far along it, as a share of its widest.
Columns that are functions of others, such as squares, then add no evidence."""
_NEAR = 0.25
"""A noisy copy is nearer than this share of the usual distance to a neighbour."""
_CLOSE_NEIGHBOURS, _ROUNDED_CHANCE = 16, 0.03
"""For rounded rows: the neighbours whose lines are tried, and the chance of one line's passing."""
_MIDDLE = 0.4
"""A row counts within this of a line's middle, as a share of its length. At an end, any would."""
_ROUNDED_SHARE, _ROUNDED_RATIO, _FEWEST_ROUNDED = 0.12, 3, 50
"""A class has been oversampled if this share of its tested rows is near such a line, and so many
times another class's share or chance's. Adult and COMPAS have up to 4%. Smaller classes are left
out."""
_FEWEST_ROUNDED_COLUMNS = 3
"""In a plane, some line passes near nearly every row."""
_ROUNDING = 2 * float(np.finfo(np.float32).eps)


def has_synthetic_rows(
    values: Array, classes: NDArray[Any], people: NDArray[Any], tested: NDArray[np.bool_]
) -> bool:
    """Say whether many of the `tested` rows of some class were made from other `people`'s rows."""
    values = _fine_columns(values)
    return values.shape[1] >= 2 and any(
        _count_made(values[rows], people[rows], chosen)
        >= max(_FEWEST_MADE, _SHARE_MADE * len(chosen))
        for rows, chosen in _samples(classes, tested, _ROWS_TESTED)
    )


def has_rounded_synthetic_rows(
    values: Array, classes: NDArray[Any], people: NDArray[Any], tested: NDArray[np.bool_]
) -> bool:
    """Say whether one class has far more rows near lines than another, and than chance gives.

    This is the weaker sign: columns that are functions of each other can give it too.
    """
    values = _fine_columns(values)
    shares = [
        _shares_near_lines(values[rows], people[rows], chosen)
        for rows, chosen in _samples(classes, tested, _ROUNDED_TESTED)
        if len(chosen) >= _FEWEST_ROUNDED
    ]
    least = min((share for share, _ in shares), default=0)
    return any(
        share >= max(_ROUNDED_SHARE, _ROUNDED_RATIO * max(least, by_chance))
        for share, by_chance in shares
    )


def _samples(
    classes: NDArray[Any], tested: NDArray[np.bool_], most: int
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Yield each class's rows, and the places among them of those to test."""
    random, kinds = np.random.default_rng(0), np.unique(classes[tested])
    count = max(2 * _FEWEST_MADE, min(most, _MOST_TESTED // len(kinds)))
    for kind in kinds:
        rows = np.flatnonzero(classes == kind)
        yield rows, random.permutation(np.flatnonzero(tested[rows]))[:count]


def _fine_columns(values: Array) -> Array:
    spaced = values[:: max(1, len(values) // _MOST_SCANNED)]
    fine = [len(np.unique(column)) >= _FEWEST_VALUES for column in spaced.T]
    return values[:, fine]


def _count_made(values: Array, people: NDArray[Any], chosen: NDArray[np.intp]) -> int:
    if len(values) <= _FEWEST_NEIGHBOURS:
        return 0
    spread = np.where((deviation := values.std(0)) > 0, deviation, 1)
    scaled, errors = values / spread, _ROUNDING * np.abs(values).max(0) / spread
    # An oversampler finds neighbours in the columns' own units, whether or not those are alike.
    near = np.hstack(
        [_nearest(table - table.mean(0), chosen, _NEIGHBOURS) for table in (values, scaled)]
    )
    made = 0
    for row, others in zip(chosen, map(np.unique, near), strict=True):
        offsets = scaled[others[people[others] != people[row]]] - scaled[row]
        offsets = offsets[(np.abs(offsets) > errors).any(1)]  # exact copies are counted elsewhere
        if len(offsets) >= _FEWEST_NEIGHBOURS:
            steps = np.maximum(errors, _steps(np.vstack([offsets, 0 * errors])))
            made += _is_near_one(offsets) or _is_between_two(offsets, steps)
    return made


def _shares_near_lines(values: Array, people: NDArray[Any], chosen: NDArray[np.intp]) -> Array:
    """Give the share of `chosen` rows near a line, and the same with neighbours' cells mixed."""
    steps = _steps(values[:_MOST_SCANNED])
    if (steps > 0).sum() < _FEWEST_ROUNDED_COLUMNS:
        return np.zeros(2)
    near = _nearest(values - values.mean(0), chosen, 1 + _CLOSE_NEIGHBOURS)
    values, random, hits = values[:, steps > 0] / steps[steps > 0], np.random.default_rng(0), []
    for row, others in zip(chosen, near, strict=True):
        offsets = values[others[people[others] != people[row]]] - values[row]
        hits.append([_is_near_line(offsets), _is_near_line(random.permuted(offsets, axis=0))])
    return np.asarray(np.mean(hits, 0))


def _is_near_line(offsets: Array) -> bool:
    """Say whether an unlikely line between two of `offsets` passes within a step of the origin."""
    offsets = np.unique(offsets, axis=0)
    starts, ends = (offsets[places] for places in np.triu_indices(len(offsets), 1))
    segments = ends - starts
    along = -(starts * segments).sum(1) / (segments * segments).sum(1)
    close = np.abs(starts + along[:, None] * segments).max(1) < 1
    # Along its longest column a line is free. In each other, it passes within two steps.
    chances = np.sort(2 / np.abs(segments).clip(min=2), axis=1)[:, 1:].prod(1)
    return bool((close & (np.abs(along - 0.5) < _MIDDLE) & (chances < _ROUNDED_CHANCE)).any())


def _nearest(table: Array, chosen: NDArray[np.intp], count: int) -> NDArray[np.intp]:
    index = NearestNeighbors(n_neighbors=min(count, len(table)), algorithm="brute")
    return np.asarray(index.fit(table).kneighbors(table[chosen], return_distance=False))


def _steps(values: Array) -> Array:
    """Find the step to which each column was rounded. It is 0 for one without ties."""
    gaps = np.diff(np.sort(values, axis=0), axis=0)
    least = np.where(gaps > 0, gaps, np.inf).min(0)
    return np.where((gaps == 0).any(0) & np.isfinite(least), least, 0)


def _is_near_one(offsets: Array) -> bool:
    """Say whether the origin is far nearer to one of `offsets` than to most.

    Only the columns in which the two differ count, since real rows often agree in the others.
    """
    nearest = offsets[np.linalg.norm(offsets, axis=1).argmin()]
    around = offsets[:, nearest != 0]
    distance, usual = np.linalg.norm(nearest), np.median(np.linalg.norm(around, axis=1))
    if distance >= _NEAR * usual:
        return False
    return bool(len(offsets) * (distance / usual) ** len(_widths(around)) < _CHANCE)


def _is_between_two(offsets: Array, steps: Array) -> bool:
    """Say whether the origin is too near the line between two of `offsets`."""
    lengths = np.linalg.norm(offsets, axis=1)
    directions = offsets / lengths[:, None]
    cosines = directions @ directions.T
    first, second = offsets[list(np.unravel_index(cosines.argmin(), cosines.shape))]
    if cosines.min() >= 0:
        return False
    segment = second - first
    miss = first - segment * (first @ segment) / (segment @ segment)
    pairs, moved = len(offsets) ** 2 / 2, (first != 0) | (second != 0)
    distance = max(float(np.linalg.norm(miss)), float(np.linalg.norm(steps[moved])) / 2)
    across = _widths(offsets[:, moved])[1:]  # a line is free along one direction
    return bool(pairs * np.prod(np.minimum(1, distance / across)) < _CHANCE)


def _widths(offsets: Array) -> Array:
    """Measure a neighbourhood along each of its wide directions, the widest first."""
    directions = np.linalg.svd(offsets, full_matrices=False)[2]
    # Medians, so that a few far neighbours don't make a tight cluster look wide.
    widths = np.sort(np.median(np.abs(offsets @ directions.T), axis=0))[::-1]
    return np.asarray(widths[widths > _WIDE * widths[0]])
