"""Progress of long loops, on stderr: the count, the rate and the time left.

Quick work shows nothing. `SELFHEALING_PROGRESS=0` and `showing("nothing")` silence all of it.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import length_hint
from typing import Any, Literal, TypeVar

from tqdm import tqdm

_Item = TypeVar("_Item")
_Shown = Literal["nothing", "long work", "every step"]
"""With `every step`, a log also names each outermost loop as it begins, however quick."""
QUIET_SECONDS = 3.0
"""Work that ends sooner than this is never shown."""
TERMINAL_SECONDS, LOG_SECONDS = 0.2, 30.0
"""Between updates: a terminal redraws its lines, while a log keeps every line."""
_FORMAT = "{desc}: {n_fmt}/{total_fmt}{postfix}, {rate_fmt}, {remaining} left"
_shown: ContextVar[_Shown] = ContextVar("shown", default="long work")


class _Log:
    """tqdm's output as whole lines, without its carriage returns and cursor movements."""

    def write(self, text: str) -> None:
        if line := text.replace("\x1b[A", "").strip():
            print(line, file=sys.stderr, flush=True)


def _what_is_shown() -> _Shown:
    silenced = os.environ.get("SELFHEALING_PROGRESS") == "0" or sys.stderr is None
    return "nothing" if silenced else _shown.get()


def is_silenced() -> bool:
    return _what_is_shown() == "nothing"


def say(message: str) -> None:
    """Write one line between the progress bars."""
    if not is_silenced():
        tqdm.write(message, sys.stderr)


@contextmanager
def progress_bar(label: str, total: int | None = None, done: int = 0) -> Iterator["tqdm[Any]"]:
    """Show a loop's progress during the block: redrawn on a terminal, or as lines in a log."""
    shown = _what_is_shown()
    in_log = shown != "nothing" and not sys.stderr.isatty()
    file: Any = _Log() if in_log else sys.stderr
    options: dict[str, Any] = {"leave": False, "bar_format": _FORMAT, "delay": QUIET_SECONDS}
    options["mininterval"] = options["maxinterval"] = LOG_SECONDS if in_log else TERMINAL_SECONDS
    options |= {"file": file, "disable": shown == "nothing", "miniters": 1}
    with tqdm(desc=label, total=total, initial=done, **options) as bar:
        if in_log and shown == "every step" and not bar.pos:
            file.write(label)
        yield bar


def track(items: Iterable[_Item], label: str) -> Iterator[_Item]:
    """Yield `items`, and show their progress under `label`."""
    with progress_bar(label, length_hint(items) or None) as bar:
        for item in items:
            yield item
            bar.update()


@contextmanager
def showing(shown: _Shown) -> Iterator[None]:
    """Set how much progress is shown, for the length of the block."""
    token = _shown.set(shown)
    try:
        yield
    finally:
        _shown.reset(token)
