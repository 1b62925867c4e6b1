"""`selfhealing heal`: fit a controller, save it, and say what it gained and what it cost."""

import json
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryFile
from time import perf_counter
from typing import Annotated, Any

import typer

from selfhealing.api.errors import InputError
from selfhealing.cli import running, subject
from selfhealing.cli.display import progress
from selfhealing.cli.export import write_export

_OF_THE_SUBJECT = ("model", "data", "plugins")
"""The keys of --set that go to an experiment. All others are arguments of `heal`."""


def heal(
    models: subject.Models,
    data: subject.Data,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The controller's file, such as c.safetensors.")
    ],
    shifted: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Unlabelled inputs from where the model will run."),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="For a faulty model, the healthy one: its weights, its name or file.py:function, "
            "or a file from save_reference.",
        ),
    ] = None,
    budget: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="With --reference, the control's share of the bytes."),
    ] = None,
    eps: subject.Eps = None,
    norm: subject.Norm = None,
    threats: subject.Threats = None,
    weights: subject.Weights = None,
    mean: subject.Mean = None,
    std: subject.Std = None,
    scores: subject.Scores = None,
    labels: subject.Labels = None,
    bounds: subject.Bounds = None,
    task: subject.Task = None,
    tolerance: subject.Tolerance = None,
    max_drop: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="The most that clean data may lose, such as 0.01."),
    ] = None,
    minutes: Annotated[float | None, typer.Option(metavar="N", help="The time budget.")] = None,
    batch_size: subject.BatchSize = None,
    seed: subject.Seed = None,
    device: running.Device = "cpu",
    export: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write the healed model as a .onnx or .pt2 file."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace what is at --export.")
    ] = False,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Another argument of `heal`, or an option of the model or the data: data.size=32",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Fit a controller to a trained model on clean data, with or without labels, and save it."""
    settings = {
        "model": subject.one_model(models, weights, mean, std, scores, labels),
        "data": data,
        "shifted": shifted,
        "reference": reference,
        "budget": budget,
        "threat": _one_or_union(subject.threat_tables(norm, eps, threats)),
        "bounds": subject.bounds_value(bounds),
        "task": subject.task_table(task, tolerance),
        "max_drop": max_drop,
        "minutes": minutes,
        "batch_size": batch_size,
        "seed": seed,
    }
    settings = subject.with_changes(settings, overrides or [])
    out, export = out.expanduser(), export and export.expanduser()
    _check_outputs(out, export, overwrite)
    from selfhealing.harness.healing.files import save

    started = perf_counter()
    keys = {key: settings.pop(key) for key in _OF_THE_SUBJECT if key in settings}
    with redirect_stdout(sys.stderr), progress():  # users' own code may print
        fit = subject.single_fit(keys, settings, device, "heal")
        if "reference" in settings:
            settings["reference"] = _reference(str(settings["reference"]), keys, device, settings)
        healed = fit.healed(settings)
        save(healed, out)
    summary = {**healed.summary(), "seconds": round(perf_counter() - started, 1)}
    typer.echo(
        json.dumps(summary, indent=1) if as_json else "\n".join(_sentences(summary, settings))
    )
    typer.echo(f"Controller: {out}", err=True)
    if export:
        with redirect_stdout(sys.stderr):
            write_export(healed, export, fit.example(healed), False, overwrite)
        typer.echo(f"Export: {export}", err=True)


def _reference(name: str, keys: Mapping[str, Any], device: str, settings: Mapping[str, Any]) -> Any:
    """Return a stored reference's path, or else the healthy model, loaded as the faulty one is."""
    from selfhealing.harness.core.storage import Record
    from selfhealing.harness.healing.reference import NOTE

    path = Path(name).expanduser()
    with suppress(InputError):
        if NOTE in Record.read(path).notes:
            return path
    table = {key: value for key, value in keys["model"].items() if key != "weights"}
    table["weights" if path.is_file() else "name"] = name
    return subject.single_fit({**keys, "model": table}, settings, device, "heal").model


def _one_or_union(threats: list[Any]) -> Any:
    return threats[0] if len(threats) == 1 else threats or None


def _check_outputs(out: Path, export: Path | None, overwrite: bool) -> None:
    """Refuse, before the fit, a file that can't or mustn't be written."""
    from selfhealing.harness.core.storage import Record
    from selfhealing.harness.healing.export import check_format

    if export is None and overwrite:
        raise InputError("--overwrite is for --export: a controller at --out is always replaced")
    if export is not None:
        check_format(export)
        if export.resolve() == out.resolve():
            raise InputError("--out and --export name the same file")
        if export.is_file() and not overwrite:
            raise InputError(f"{export} exists: choose another --export, or add --overwrite")
    for file in filter(None, (out, export)):
        _check_writable(file)
    is_replaceable = not (out.exists() and out.stat().st_size)
    with suppress(InputError):
        is_replaceable = is_replaceable or "recipe" in Record.read(out).notes
    if not is_replaceable:
        raise InputError(f"{out} exists and holds no controller: choose another --out")


def _check_writable(file: Path) -> None:
    try:
        if file.exists() and not file.is_file():
            raise InputError(f"{file} is no ordinary file: name a new one")
        nearest = next(folder for folder in file.absolute().parents if folder.exists())
        TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None


def _sentences(summary: Mapping[str, Any], arguments: Mapping[str, Any]) -> list[str]:
    """Say what the fit gained and what it cost, as far as it measured those."""
    unit = summary.get("unit", "accuracy")
    lines = [f"Healed by the method {summary['method']} in {summary['seconds']:.0f} s."]
    if summary.get("interrupted"):
        lines.append("Training was stopped early, and this is the controller that it had reached.")
    if summary.get("trained") == 0:
        lines.append("Gain: none. The controller does nothing, so the model answers as before.")
    elif "disturbed_after" in summary:
        before, after = summary["disturbed_before"], summary["disturbed_after"]
        gain = f"won back {after - before:.1%} of {unit}"
        if unit == "accuracy":
            gain = f"went from {before:.1%} to {after:.1%} accuracy"
        lines.append(f"Gain: held-out samples under random disturbances {gain}.")
    elif "held_out_after" in summary:
        before, after = summary["held_out_before"], summary["held_out_after"]
        lines.append(f"Gain: on held-out samples, {unit} went from {before:.1%} to {after:.1%}.")
    if "bytes" in summary:
        share = summary["bytes"] / summary["model_bytes"]
        lines.append(
            f"Cost: the control takes {summary['bytes']:,} bytes, or {share:.1%} of the packed "
            f"model, and a pass takes {summary['pass_time']:.2f} times as long."
        )
    elif "drop" in summary:
        bound = summary.get("drop_bound")
        at_most = "" if bound is None else f", and at most {bound:.1%} with 95% confidence"
        lines.append(f"Cost: clean held-out samples lost {summary['drop']:.1%} of {unit}{at_most}.")
    if summary.get("controlled"):
        lines.append(f"The controller acts on {summary['controlled']:.1%} of clean samples.")
    under = "the threat" if "threat" in arguments else "labelled data from where the model runs"
    lines.append(f"To measure the gain on {under}, use `selfhealing evaluate --controller`.")
    return lines
