"""`selfhealing run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from selfhealing.cli import running
from selfhealing.cli.display import Overwrite
from selfhealing.harness.runs.source import locate


def run(
    experiment: Annotated[str, typer.Argument(help="A built-in name or a TOML file.")],
    out: running.Out = None,
    overwrite: Overwrite = False,
    overrides: running.Overrides = None,
    samples: running.SampleCount = None,
    full: Annotated[bool, typer.Option("--full", help="Run the file's [full] size.")] = False,
    save_adversarial: running.SaveAdversarial = False,
    device: running.Device = "cpu",
    workers: running.WorkerCount = None,
    scheduler: running.Scheduler = None,
    require: running.Require = None,
    against: running.Against = None,
    as_json: running.AsJson = False,
) -> None:
    """Run an experiment. Running it again resumes it."""
    path, where = locate(experiment), running.Placement(device, workers, scheduler)

    def read() -> Any:
        from selfhealing.harness.runs.runner import read_experiment

        found = read_experiment(path, running.changes(overrides, samples, save_adversarial), full)
        if found.minutes is not None:
            minutes = "a minute" if found.minutes == 1 else f"{found.minutes:,g} minutes"
            time = f"about {minutes} of one CPU core"
            typer.echo(f"As written, {path.stem} takes {time}.", err=True)
        return found

    running.execute(
        read, out or Path("runs", path.stem), where, require, against, as_json, overwrite
    )
