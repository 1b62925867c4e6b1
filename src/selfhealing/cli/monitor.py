"""`selfhealing monitor`: say whether new inputs are like the clean data, and if not, why."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from selfhealing.cli import running, subject
from selfhealing.cli.display import Overwrite, progress


def monitor(
    new: Annotated[
        str, typer.Argument(metavar="NEW", help="A folder or file of new inputs, in their order.")
    ],
    models: subject.Models,
    data: subject.Data,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page.")] = Path("monitor.html"),
    controller: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Watch the model under this controller.")
    ] = None,
    auto_heal: Annotated[
        bool, typer.Option("--auto-heal", help="Repair each shift, and show how that goes.")
    ] = False,
    run_length: Annotated[
        float | None,
        typer.Option(metavar="N", help="The least mean number of samples before a false alarm."),
    ] = None,
    spacing: Annotated[
        int | None, typer.Option(metavar="N", help="Watch one sample in so many, as for video.")
    ] = None,
    weights: subject.Weights = None,
    mean: subject.Mean = None,
    std: subject.Std = None,
    scores: subject.Scores = None,
    labels: subject.Labels = None,
    task: subject.Task = None,
    batch_size: subject.BatchSize = None,
    seed: subject.Seed = None,
    device: running.Device = "cpu",
    overwrite: Overwrite = False,
    overrides: subject.Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the status as JSON.")] = False,
) -> None:
    """Compare new inputs with clean data, and write a timeline. It exits with 1 on any alarm."""
    table = subject.one_model(models, weights, mean, std, scores, labels)
    keys = subject.with_changes({"model": table, "data": data}, overrides or [])
    shared = subject.given(
        {"task": subject.task_table(task, None), "batch_size": batch_size, "seed": seed}
    )
    own = subject.given({"run_length": run_length, "spacing": spacing, "auto_heal": auto_heal})
    from selfhealing.harness.healing.files import load
    from selfhealing.harness.monitoring.monitor import Monitor
    from selfhealing.harness.monitoring.replay import replay

    with redirect_stdout(sys.stderr), progress():  # users' own code may print
        # With no defence to fit, none of a table's rows are set aside for one.
        fit = subject.single_fit({**keys, "defences": []}, shared, device, "monitor")
        inputs = fit.new_inputs(new)
        model = fit.model if controller is None else load(controller, fit.model)
        columns = None if fit.encoding is None else fit.encoding.features
        watching = Monitor(model, fit.unseen, columns=columns, **shared, **own)
        replay(watching, inputs, batch_size)
        watching.report(out, overwrite)
    status, events = watching.status(), watching.events
    typer.echo(status.to_json() if as_json else str(status))
    for event in events:
        typer.echo(f"Sample {event.position:,}, {event.kind}: {event.description}.", err=as_json)
    typer.echo(f"Page: {out}", err=True)
    if status.alarm or events:
        raise typer.Exit(1)
