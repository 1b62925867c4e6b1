"""`selfhealing save-reference`: store a healthy model's statistics, for `heal --reference`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from selfhealing.cli import running, subject
from selfhealing.cli.display import progress


def save_reference(
    models: subject.Models,
    data: subject.Data,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The file, such as reference.safetensors.")
    ],
    weights: subject.Weights = None,
    mean: subject.Mean = None,
    std: subject.Std = None,
    scores: subject.Scores = None,
    labels: subject.Labels = None,
    task: subject.Task = None,
    batch_size: subject.BatchSize = None,
    seed: subject.Seed = None,
    device: running.Device = "cpu",
    overrides: subject.Overrides = None,
) -> None:
    """Store a healthy model's statistics, from which a faulty copy can be healed without it."""
    table = subject.one_model(models, weights, mean, std, scores, labels)
    keys = subject.with_changes({"model": table, "data": data}, overrides or [])
    options = {"task": subject.task_table(task, None), "batch_size": batch_size, "seed": seed}
    from selfhealing.harness.healing.save_reference import save_reference as save

    with redirect_stdout(sys.stderr), progress():  # users' own code may print
        fit = subject.single_fit(keys, subject.given(options), device, "save-reference")
        save(fit.model, fit.data, out, **subject.given(options))
    typer.echo(f"Reference: {out}", err=True)
