"""Tables on stdout and progress on stderr."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from operator import length_hint
from typing import Any

import rich.progress
import rich.table
from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.text import Text

from selfhealing.api.progress import shown_by
from selfhealing.harness.report.parts import Table


def print_table(table: Table) -> None:
    """A pipe gets each row on one line. A narrow terminal wraps rows, and cuts nothing."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000
    shown = rich.table.Table(box=SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        shown.add_column(Text(column), overflow="fold")
    for row in table.rows:
        shown.add_row(*map(Text, row))
    console.print(shown)
    for index, note in enumerate(table.notes):
        console.print(Text(note if index else f"\n{note}"))


@contextmanager
def progress() -> Iterator[None]:
    """Show progress: bars on a terminal, and a line per outermost step in a log."""
    console = Console(stderr=True)
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    bars = rich.progress.Progress(*columns, console=console, transient=True)

    def display(items: Iterable[Any], label: str) -> Iterator[Any]:
        if not console.is_terminal and not bars.tasks:
            console.print(Text(label), soft_wrap=True)
        task = bars.add_task(label, total=length_hint(items) or None)
        try:
            for item in items:
                yield item
                bars.advance(task)
        finally:
            bars.remove_task(task)

    with bars if console.is_terminal else nullcontext(), shown_by(display):
        yield
