"""Saying what a reader passed over."""

import warnings
from collections.abc import Sequence

_NAMED = 5


def left_out(what: str, names: Sequence[object]) -> None:
    """Warn, with their count and the first few, if there are any `names`."""
    if len(names):
        listed = ", ".join(map(str, names[:_NAMED])) + (", …" if len(names) > _NAMED else "")
        warnings.warn(f"left out, {what} ({len(names):,}): {listed}", stacklevel=2)
