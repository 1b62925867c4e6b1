"""`selfhealing report`."""

from pathlib import Path
from typing import Annotated

import typer

from selfhealing.api.errors import InputError
from selfhealing.cli.display import print_table

_OURS = {
    ".html": b'name="generator" content="selfhealing"',
    ".csv": b"run,kind,",
    ".md": b"Written by selfhealing",
    ".tex": b"Written by selfhealing",
}
"""Each format, with what marks a file as an earlier report that may be replaced."""


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A .html page, or a .csv, .md or .tex table.")
    ] = Path("report.html"),
) -> None:
    """Write one page or table that compares runs."""
    from selfhealing.harness.core.storage import write_atomically
    from selfhealing.harness.runs import export
    from selfhealing.harness.runs.folder import StoredRun
    from selfhealing.harness.runs.report import headline, write_report

    runs, suffix = [StoredRun.open(folder) for folder in folders], out.suffix.lower()
    if suffix not in _OURS:
        raise InputError(f"--out must end in one of {', '.join(_OURS)}")
    if out.is_file() and _OURS[suffix] not in out.read_bytes()[:400]:
        raise InputError(f"{out} exists and isn't a report: choose another --out")
    tables = headline(runs)
    if suffix == ".html":
        write_report(runs, out)
    elif suffix == ".csv":
        write_atomically(out, export.as_csv(runs))
    else:
        write_atomically(out, (export.as_markdown if suffix == ".md" else export.as_latex)(tables))
    for table in tables:
        print_table(table)
    typer.echo(f"Report: {out}", err=True)
