"""Tables on stdout and progress on stderr."""

from contextlib import AbstractContextManager
from typing import Annotated

import rich.table
import typer
from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.text import Text

from selfhealing._internal.progress.display import showing
from selfhealing.harness.runs.pages.parts import Table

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
    for at, row in enumerate(table.rows):
        shown.add_row(*(Text(c, "bold" * ((at, n) in table.bold)) for n, c in enumerate(row)))
    for lines in filter(None, (table.verdicts, table.heading)):
        console.print(Text("\n".join(lines) + "\n"))
    if table.columns:
        console.print(shown)
    if table.notes:
        console.print(Text("\n" + "\n".join(table.notes)))


def progress() -> AbstractContextManager[None]:
    """Show the progress of a command."""
    return showing("every step")
