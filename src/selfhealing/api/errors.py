"""The errors that the command line prints as one line instead of a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The user's input is wrong. The message is one line that names the cause."""


class UnknownNameError(InputError):
    """A name is none of those that are known."""

    def __init__(self, message: str, what: str = "") -> None:
        super().__init__(message)
        self.what = what
        """The kind of thing that was named, such as "column"."""


class NotInstalledError(InputError):
    """A package or a download is missing. The message says how to get it."""


class AttackError(RuntimeError):
    """An attack crashed or broke the rules, so the evaluation has no result."""


def unknown(what: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a name that isn't one of `known`, with the nearest match."""
    names = list(known)
    if close := get_close_matches(str(name).lower(), names, n=1):
        return UnknownNameError(f"unknown {what} {name!r}: did you mean {close[0]!r}?", what)
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return UnknownNameError(f"unknown {what} {name!r}: choose from {listed or 'none'}", what)


def brief(error: BaseException) -> str:
    """Return someone else's exception as one line, for use inside our own message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
