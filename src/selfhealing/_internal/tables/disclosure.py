"""What a saved file may hold of a table: values that several people share, and rounded figures."""

from math import floor, isfinite, log10

FEWEST_HOLDERS = 5
"""A value or a word that fewer people have may be a name or an id. Statistical offices commonly
suppress counts under this size."""


def fewest_holders(people: int) -> int:
    """Count the people who must share a value. Under 50 people, a tenth of them will do, or two."""
    return min(FEWEST_HOLDERS, max(2, people // 10))


def rounded(value: float, spread: float, digits: int = 2) -> float:
    """Round `value` at the place of the last of `digits` significant digits of `spread`.

    A median or a quantile is one person's own cell, and stops being that once it is rounded.
    """
    if not (spread > 0 and isfinite(spread)):
        return float(value)
    return round(float(value), digits - 1 - floor(log10(spread)))
