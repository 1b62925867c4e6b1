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
    paper: Annotated[
        bool,
        typer.Option(
            "--paper", help="Methods by threats, as mean ± standard deviation over seeds."
        ),
    ] = False,
    figure: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --paper: robust, oblivious or another.")
    ] = None,
    plots: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save every plot there, as PDF and SVG.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one page or table that compares runs. Two robustness runs get a paired test."""
    from selfhealing.harness.core.storage import starts_with_mark, write_result
    from selfhealing.harness.runs import export
    from selfhealing.harness.runs.folder import StoredRun
    from selfhealing.harness.runs.pages.plots import save_plots
    from selfhealing.harness.runs.paper import over_seeds, paper_table, wide
    from selfhealing.harness.runs.report import details, results_of, write_report

    runs, suffix = StoredRun.open_all(folders), out.suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(f"--out must end in one of {', '.join(_FORMATS)}: for plots, use --plots")
    if figure and not paper:
        raise InputError("--figure goes with --paper")
    cells = over_seeds(runs, figure) if paper else None
    tables = results_of(runs) if cells is None else [paper_table(cells, figure)]
    if suffix == ".html":
        write_report(runs, out, overwrite, tables)
    elif suffix == ".csv":
        text = export.as_csv(export.every_value(runs) if cells is None else wide(cells))
        ours = starts_with_mark(out, "run,kind,") or starts_with_mark(out, " best,")
        write_result(out, text.encode(), ours, overwrite)
    else:
        text = export.as_markdown(tables) if suffix == ".md" else export.as_latex(tables)
        write_result(out, text.encode(), starts_with_mark(out, export.MARK), overwrite)
    if plots:
        typer.echo(f"Plots: {save_plots(details(runs), plots, overwrite)} in {plots}", err=True)
    for number, table in enumerate(tables):
        typer.echo(nl=number > 0)
        print_table(table)
    typer.echo(f"Report: {out}", err=True)
