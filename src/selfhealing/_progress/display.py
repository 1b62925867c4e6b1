"""Progress of long loops, on stderr: the count, the rate and the time left.

Quick work shows nothing. `SELFHEALING_PROGRESS=0` and `shown_by(None)` silence all of it.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from operator import length_hint
from shutil import get_terminal_size
from time import monotonic
from typing import TypeVar

_Item = TypeVar("_Item")
QUIET_SECONDS = 3.0
"""Work that ends sooner than this is never shown."""
_TERMINAL_SECONDS, _LOG_SECONDS = 0.2, 30.0
"""Between updates: a terminal redraws one line, while a log keeps every line."""


@dataclass(eq=False)
class Activity:
    """One loop in progress."""

    label: str
    total: int | None
    done: int = 0
    detail: Callable[[], str] = str
    """More to show, such as the loss. It is called only when a line is drawn."""
    seconds: float = 0.0
    """The time that the finished steps took. A long step in progress doesn't lower the rate."""
    resumed_at: int = 0
    """Steps that an earlier process did, which say nothing about the rate."""

    def __str__(self) -> str:
        parts = [f"{self.done:,}" + (f"/{self.total:,}" if self.total else ""), self.detail()]
        if self.seconds and (rate := (self.done - self.resumed_at) / self.seconds) > 0:
            parts.append(f"{rate:,.1f}/s" if rate >= 1 else f"{1 / rate:,.1f} s each")
            if self.total:
                parts.append(f"{timedelta(seconds=round((self.total - self.done) / rate))} left")
        return f"{self.label}: {', '.join(filter(None, parts))}"


class Display:
    """Shows the activities in progress, the outermost first."""

    def __init__(self) -> None:
        self.activities: list[Activity] = []
        self._due, self._drawn = 0.0, 0

    def enter(self, activity: Activity) -> None:
        if not self.activities:
            self._due = monotonic() + QUIET_SECONDS
        self.activities.append(activity)

    def update(self) -> None:
        if monotonic() < self._due or sys.stderr is None:
            return
        lines = [str(each) for each in self.activities]
        if not sys.stderr.isatty():
            self._due = monotonic() + _LOG_SECONDS
            print(" | ".join(lines), file=sys.stderr, flush=True)
            return
        self._due, width = monotonic() + _TERMINAL_SECONDS, get_terminal_size().columns - 1
        while len(lines) > 1 and len(" | ".join(lines)) > width:
            del lines[0]
        self._draw(" | ".join(lines)[:width])

    def leave(self, activity: Activity) -> None:
        self.activities.remove(activity)
        if self._drawn and not self.activities:
            self._draw("")

    def _draw(self, line: str) -> None:
        print(f"\r{line:{self._drawn}}", end="" if line else "\r", file=sys.stderr, flush=True)
        self._drawn = len(line)


_STDERR = Display()
_display: ContextVar[Display | None] = ContextVar("display", default=_STDERR)


@contextmanager
def progress_of(activity: Activity) -> Iterator[Callable[[int], None]]:
    """Show `activity` during the block. Call what this yields with the number of steps done."""
    display = None if os.environ.get("SELFHEALING_PROGRESS") == "0" else _display.get()

    started = monotonic()

    def reached(done: int) -> None:
        activity.done, activity.seconds = done, monotonic() - started
        if display:
            display.update()

    if display:
        display.enter(activity)
    try:
        yield reached
    finally:
        if display:
            display.leave(activity)


def track(items: Iterable[_Item], label: str) -> Iterator[_Item]:
    """`items`, with their progress shown under `label`."""
    with progress_of(Activity(label, length_hint(items) or None)) as reached:
        for done, item in enumerate(items, 1):
            yield item
            reached(done)


@contextmanager
def shown_by(display: Display | None) -> Iterator[None]:
    """Send the progress of everything inside the block to `display`, or nowhere."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
