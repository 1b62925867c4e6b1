"""Paths in labels, cut to the part that a reader needs."""

import re
from collections.abc import Sequence

_ABSOLUTE = re.compile(r"(?<![^\s,])(?:[A-Za-z]:)?[/\\](?:[^/\\,]*[^/\\,\s][/\\])+[^/\\,\s]+")
_SEPARATOR = re.compile(r"[/\\]")
_MOST_PARTS = 32


def short_paths(labels: Sequence[str], whole: bool = False) -> list[str]:
    """Cut each absolute path in `labels` to as few last parts as keep different labels apart.

    With `whole`, each label is one path, whatever it holds.
    """

    def cut(label: str, parts: int) -> str:
        def tail(path: str) -> str:
            return "/".join(_SEPARATOR.split(path)[-parts:])

        return tail(label) if whole else _ABSOLUTE.sub(lambda match: tail(match[0]), label)

    for parts in range(1, _MOST_PARTS):
        short = [cut(label, parts) for label in labels]
        if len(set(short)) == len(set(labels)):
            return short
    return list(labels)
