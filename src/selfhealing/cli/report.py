"""`selfhealing report`."""

from pathlib import Path
from typing import Annotated

import typer

from selfhealing.api.errors import InputError
from selfhealing.cli.display import print_table


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page.")] = Path("report.html"),
) -> None:
    """Write one page that compares runs."""
    from selfhealing.harness.report.runs import headline, write_report
    from selfhealing.harness.runs.folder import StoredRun

    runs = [StoredRun.open(folder) for folder in folders]
    if out.is_file() and b'name="generator" content="selfhealing"' not in out.read_bytes():
        raise InputError(f"{out} exists and isn't a report: choose another --out")
    write_report(runs, out)
    for table in headline(runs):
        print_table(table)
    typer.echo(f"Report: {out}", err=True)
