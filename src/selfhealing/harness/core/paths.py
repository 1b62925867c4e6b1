"""Paths in labels, cut to the part that a reader needs."""

import re
from collections.abc import Sequence

_ABSOLUTE = re.compile(r"(?<![^\s,])(?:[A-Za-z]:)?[/\\](?:[^/\\,]*[^/\\,\s][/\\])+[^/\\,\s]+")
_SEPARATOR = re.compile(r"[/\\]")
_MOST_PARTS = 32


def short_paths(labels: Sequence[str], whole: bool = False) -> list[str]:
    """`labels`, with as few last parts of each absolute path as keep different labels apart.

    With `whole`, each label is one path, whatever it holds.
    """

    def cut(label: str, parts: int) -> str:
        def tail(path: str) -> str:
            return "/".join(_SEPARATOR.split(path)[-parts:])

        return tail(label) if whole else _ABSOLUTE.sub(lambda found: tail(found[0]), label)

    tries = ([cut(label, parts) for label in labels] for parts in range(1, _MOST_PARTS))
    return next((each for each in tries if len(set(each)) == len(set(labels))), list(labels))
