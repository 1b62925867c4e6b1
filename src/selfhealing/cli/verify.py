"""`selfhealing verify`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from selfhealing._internal.progress.display import track
from selfhealing._internal.registry.lookup import installed
from selfhealing.api.errors import InputError
from selfhealing.cli.display import print_table, progress

EXAMPLES = 100


def verify(
    claims: Annotated[
        list[str] | None, typer.Argument(metavar="[CLAIM...]", help="Default: all of them.")
    ] = None,
    examples: Annotated[int, typer.Option(metavar="N", help="Cases for each check.")] = EXAMPLES,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides every case.")] = 0,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write DIR/theory.html, with plots.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON alone.")] = False,
) -> None:
    """Check the papers' claims numerically. Exits with 1 if any fails."""
    names = _chosen(claims or [])
    if examples < 1 or seed < 0:
        raise InputError("--examples must be at least 1, and --seed at least 0")
    if out is not None and out.exists() and not out.is_dir():
        raise InputError(f"--out takes a folder, and {out} is a file")

    from selfhealing.theory import runner, summary

    with redirect_stdout(sys.stderr), progress():  # others' claims may print
        outcomes = [runner.verify(name, examples, seed) for name in track(names, "Checking claims")]
    if as_json:
        typer.echo(summary.as_json(outcomes))
    else:
        for text in filter(None, map(summary.explanation, outcomes)):
            typer.echo(f"{text}\n")
        print_table(summary.overview(outcomes))
    if out is not None:
        from selfhealing.theory.page import write_report

        with redirect_stdout(sys.stderr):
            write_report(out / "theory.html", outcomes, examples, seed)
        typer.echo(f"Report: {out / 'theory.html'}", err=True)
    if any(each.status == "fails" for each in outcomes):
        raise typer.Exit(1)


def _chosen(typed: list[str]) -> list[str]:
    registry = installed()
    named = [registry.find("claim", name).ref.name for name in typed]
    for problem in registry.problems:
        typer.echo(f"warning: {problem}", err=True)
    return list(dict.fromkeys(named or registry.entries["claim"]))
