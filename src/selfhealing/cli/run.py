"""`selfhealing run`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from selfhealing.cli.display import print_table, progress
from selfhealing.harness.runs.source import locate


def run(
    experiment: Annotated[str, typer.Argument(help="A built-in name or a TOML file.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. Default: runs/NAME.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a key: threats.0.eps=0.05"),
    ] = None,
    samples: Annotated[
        int | None, typer.Option(metavar="N", help="Use a seeded random subset of this size.")
    ] = None,
    device: Annotated[str, typer.Option(help="A torch device, such as cuda.")] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print results.json alone.")] = False,
) -> None:
    """Run an experiment. Running it again resumes it."""
    path = locate(experiment)
    folder = out or Path("runs", path.stem)
    overrides = [*(overrides or []), *([] if samples is None else [f"samples={samples}"])]

    from selfhealing.harness.report.runs import headline
    from selfhealing.harness.runs.runner import read_experiment, run_experiment

    try:
        with redirect_stdout(sys.stderr), progress():  # users' own code may print
            stored = run_experiment(read_experiment(path, overrides), folder, device)
    except KeyboardInterrupt:
        typer.echo(f"Stopped. Finished work is in {folder}: the same command resumes.", err=True)
        raise typer.Exit(130) from None
    if as_json:
        typer.echo(json.dumps(stored.results, indent=1))
    else:
        print_table(headline([stored])[0])
    typer.echo(f"Report: {folder / 'report.html'}", err=True)
