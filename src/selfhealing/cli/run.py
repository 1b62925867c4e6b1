"""`selfhealing run`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from selfhealing.cli.display import print_table, progress
from selfhealing.harness.runs.require import Bound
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
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=512, help="Use N local processes.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Use this Dask scheduler's workers.")
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(metavar="BOUND", help='Exit with 1 unless the interval clears "robust>=0.6".'),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print results.json alone.")] = False,
) -> None:
    """Run an experiment. Running it again resumes it."""
    path, bounds = locate(experiment), [Bound.parse(text) for text in require or []]
    folder = out or Path("runs", path.stem)
    overrides = [*(overrides or []), *([] if samples is None else [f"samples={samples}"])]

    try:
        from selfhealing.harness.cluster import connected
        from selfhealing.harness.report.runs import headline
        from selfhealing.harness.runs.kinds import kind_named
        from selfhealing.harness.runs.runner import read_experiment, run_experiment

        with redirect_stdout(sys.stderr), progress():  # users' own code may print
            checked = read_experiment(path, overrides)
            with connected(workers, scheduler) as cluster:
                stored = run_experiment(checked, folder, device, cluster)
    except KeyboardInterrupt:
        typer.echo(f"Stopped. Finished work is in {folder}: the same command resumes.", err=True)
        raise typer.Exit(130) from None
    if as_json:
        typer.echo(json.dumps(stored.results, indent=1))
    else:
        print_table(headline([stored])[0])
    typer.echo(f"Report: {folder / 'report.html'}", err=True)
    rows = list(map(kind_named(checked.kind).describe, stored.results["rows"]))
    if misses := [miss for bound in bounds for miss in bound.misses(rows)]:
        typer.echo("\n".join(f"Not met: {miss}" for miss in misses), err=True)
        raise typer.Exit(1)
