"""What `run` and `evaluate` share: their common options, and running an experiment."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from selfhealing.api.errors import InputError
from selfhealing.cli.display import print_table, progress
from selfhealing.harness.runs.require import Bound

if TYPE_CHECKING:  # which imports torch
    from selfhealing.harness.runs.kinds import Experiment

Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run folder. Default: runs/NAME.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key: threats.0.eps=0.05"),
]
SampleCount = Annotated[
    int | None, typer.Option(metavar="N", help="Use a seeded random subset of this size.")
]
SaveAdversarial = Annotated[
    bool, typer.Option("--save-adversarial", help="Keep every adversarial input in the run folder.")
]
Device = Annotated[str, typer.Option(help="A torch device, such as cuda.")]
WorkerCount = Annotated[
    int | None, typer.Option(metavar="N", min=1, max=512, help="Use N local processes.")
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Use this Dask scheduler's workers.")
]
Require = Annotated[
    list[str] | None,
    typer.Option(metavar="BOUND", help='Exit with 1 unless the interval clears "robust>=0.6".'),
]
Against = Annotated[
    Path | None,
    typer.Option(metavar="RUN", help="Exit with 1 if a figure is significantly worse than there."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print results.json alone.")]


class Placement(NamedTuple):
    device: str
    workers: int | None
    scheduler: str | None


def changes(overrides: list[str] | None, samples: int | None, save_adversarial: bool) -> list[str]:
    """Every option that stands for a key of the experiment, as KEY=VALUE."""
    sized = [] if samples is None else [f"samples={samples}"]
    own = [*sized, *["save_adversarial=true"] * save_adversarial]
    for key in (each.partition("=")[0] for each in own):
        if any(each.partition("=")[0].strip() == key for each in overrides or []):
            raise InputError(f"{key} is given twice: by its option, and by --set")
    return [*(overrides or []), *own]


def execute(
    read: Callable[[], "Experiment"],
    folder: Path,
    where: Placement,
    require: list[str] | None,
    against: Path | None,
    as_json: bool,
    overwrite: bool,
) -> None:
    bounds = [Bound.parse(text) for text in require or []]
    try:
        from selfhealing.harness.runs.folder import StoredRun
        from selfhealing.harness.runs.gate import Gate
        from selfhealing.harness.runs.report import headline
        from selfhealing.harness.runs.runner import run_experiment
        from selfhealing.harness.runs.workers.cluster import connected

        gate = Gate(bounds, StoredRun.open(against) if against else None)
        with redirect_stdout(sys.stderr), progress():  # users' own code may print
            checked = read()
            with connected(where.workers, where.scheduler, where.device) as cluster:
                stored = run_experiment(checked, folder, where.device, cluster, overwrite, gate)
    except KeyboardInterrupt:
        typer.echo(f"Stopped. Finished work is in {folder}: the same command resumes.", err=True)
        raise typer.Exit(130) from None
    if as_json:
        typer.echo(json.dumps(stored.results, indent=1))
    else:
        print_table(headline([stored])[0])
    typer.echo(f"Report: {folder / 'report.html'}", err=True)
    if "error" in (outcome := stored.results.get("gate", {})):
        raise InputError(outcome["error"])
    if missed := [check for check in outcome.get("checks", ()) if not check["passed"]]:
        typer.echo("\n".join(f"Not met: {r}" for c in missed for r in c["reasons"]), err=True)
        raise typer.Exit(1)
