"""Pieces of sentences that messages and pages share."""

from collections.abc import Sequence


def listed(names: Sequence[object], most: int = 8) -> str:
    """The first few of `names`, for a sentence."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest
