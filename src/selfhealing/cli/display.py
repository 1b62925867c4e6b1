"""Tables on stdout and progress on stderr."""

from contextlib import AbstractContextManager
from typing import Annotated

import rich.table
import typer
from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.text import Text

from selfhealing._progress.display import showing
from selfhealing.harness.report.parts import Table

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace what is at --out, and keep no copy of it.")
]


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
    if table.heading:
        console.print(Text("\n".join(table.heading) + "\n"))
    console.print(shown)
    for index, note in enumerate(table.notes):
        console.print(Text(note if index else f"\n{note}"))


def progress() -> AbstractContextManager[None]:
    """Show the progress of a command."""
    return showing("every step")
