"""Progress of long loops. Silent unless the caller installs a display."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

_Item = TypeVar("_Item")
Display = Callable[[Iterable[Any], str], Iterable[Any]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def track(items: Iterable[_Item], label: str) -> Iterable[_Item]:
    """`items`, with their progress shown under `label`."""
    display = _display.get()
    return items if display is None else display(items, label)


@contextmanager
def shown_by(display: Display | None) -> Iterator[None]:
    """Send the progress of everything inside the block to `display`."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
