"""`selfhealing evaluate`: a robustness experiment that fits nothing, written as options."""

import re
from pathlib import Path
from typing import Annotated

import typer

from selfhealing.api.errors import InputError
from selfhealing.cli import running, subject
from selfhealing.cli.display import Overwrite
from selfhealing.harness.runs.source import toml_value


def evaluate(
    models: subject.Models,
    data: subject.Data,
    eps: subject.Eps = None,
    norm: subject.Norm = None,
    threats: subject.Threats = None,
    controller: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="A saved controller, to compare with the model alone."),
    ] = None,
    new_data: Annotated[
        bool,
        typer.Option("--new-data", help="The controller wasn't fitted on this data: use it all."),
    ] = False,
    weights: subject.Weights = None,
    mean: subject.Mean = None,
    std: subject.Std = None,
    scores: subject.Scores = None,
    labels: subject.Labels = None,
    bounds: subject.Bounds = None,
    task: subject.Task = None,
    tolerance: subject.Tolerance = None,
    target: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The class that the attacker must reach.")
    ] = None,
    attack: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="An attack to run instead of the suite."),
    ] = None,
    effort: Annotated[str | None, typer.Option(help="quick, standard or thorough.")] = None,
    planted: Annotated[
        bool, typer.Option("--planted", help="Test the attacks on examples known to exist.")
    ] = False,
    curve: Annotated[
        bool, typer.Option("--curve", help="Also find the accuracy at every budget.")
    ] = False,
    batch_size: subject.BatchSize = None,
    seed: subject.Seed = None,
    save_adversarial: running.SaveAdversarial = False,
    out: running.Out = None,
    overwrite: Overwrite = False,
    overrides: running.Overrides = None,
    samples: running.SampleCount = None,
    device: running.Device = "cpu",
    workers: running.WorkerCount = None,
    scheduler: running.Scheduler = None,
    require: running.Require = None,
    against: running.Against = None,
    as_json: running.AsJson = False,
) -> None:
    """Measure trained models' accuracy, under any threats. Nothing is trained or healed."""
    if new_data and not controller:
        raise InputError("--new-data needs a --controller: without one, all the data is used")
    tables = subject.model_tables(models, weights, mean, std, scores, labels)
    settings = {
        "model": tables if tables[1:] else tables[0],
        "data": data,
        "defences": [{"saved": file, "new_data": new_data} for file in controller or []],
        "threats": subject.threat_tables(norm, eps, threats),
        "bounds": subject.bounds_value(bounds),
        "task": subject.task_table(task, tolerance),
        "target": target and toml_value(target),
        "attacks": attack and [toml_value(each) for each in attack],
        "effort": effort,
        "planted": planted or None,
        "curve": curve or None,
        "batch_size": batch_size,
        "seed": seed,
    }
    settings = subject.with_changes(settings, running.changes(overrides, samples, save_adversarial))
    name = re.sub(r"[^\w.]+", "-", "-".join([*models, Path(data).stem])).strip("-.")[-80:]
    running.execute(
        lambda: subject.trained_experiment(settings, "evaluate"),
        out or Path("runs", name),
        running.Placement(device, workers, scheduler),
        require,
        against,
        as_json,
        overwrite,
    )
