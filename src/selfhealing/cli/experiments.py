"""`selfhealing list` and `selfhealing show`."""

from typing import Annotated

import typer

from selfhealing._internal.registry.lookup import installed
from selfhealing.cli.display import print_table
from selfhealing.harness.runs.pages.parts import Table
from selfhealing.harness.runs.source import locate, read_text


def list_experiments() -> None:
    """List the built-in experiments."""
    entries = sorted(installed().entries["experiment"].items())
    print_table(Table(["name", "description"], [[name, e.ref.summary] for name, e in entries]))


def show(name: Annotated[str, typer.Argument(help="A built-in experiment.")]) -> None:
    """Print an experiment's TOML, as a start for your own."""
    typer.echo(read_text(locate(name)), nl=False)
