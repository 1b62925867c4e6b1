"""`selfhealing report`."""

from pathlib import Path
from typing import Annotated

import typer

from selfhealing.api.errors import InputError
from selfhealing.cli.display import Overwrite, print_table

_FORMATS = (".html", ".csv", ".md", ".tex")


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A .html page, or a .csv, .md or .tex table.")
    ] = Path("report.html"),
    overwrite: Overwrite = False,
) -> None:
    """Write one page or table that compares runs."""
    from selfhealing.harness.core.storage import starts_with_mark, write_result
    from selfhealing.harness.runs import export
    from selfhealing.harness.runs.folder import StoredRun
    from selfhealing.harness.runs.report import headline, write_report

    runs, suffix = [StoredRun.open(folder) for folder in folders], out.suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(f"--out must end in one of {', '.join(_FORMATS)}")
    tables = headline(runs)
    if suffix == ".html":
        write_report(runs, out, overwrite)
    else:
        as_text = export.as_markdown if suffix == ".md" else export.as_latex
        text = export.as_csv(runs) if suffix == ".csv" else as_text(tables)
        ours = starts_with_mark(out, "run,kind," if suffix == ".csv" else export.MARK)
        write_result(out, text.encode(), ours, overwrite)
    for table in tables:
        print_table(table)
    typer.echo(f"Report: {out}", err=True)
