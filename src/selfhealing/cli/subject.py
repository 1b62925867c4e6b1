"""What several commands share: the options that name a model, its data and a threat."""

from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from selfhealing.api.errors import InputError
from selfhealing.harness.runs.source import overridden, toml_value

if TYPE_CHECKING:  # which imports torch
    from selfhealing.harness.robustness.experiment import Robustness
    from selfhealing.harness.robustness.single_fit import SingleFit

_SINGLE = ("--norm", "--mean", "--std", "--scores", "--labels", "--data", "--target", "--shifted")

Models = Annotated[
    list[str],
    typer.Option(
        "--model",
        metavar="NAME",
        help="file.py:function, a hub name or timm/NAME. `evaluate` compares several.",
    ),
]
Data = Annotated[
    str,
    typer.Option(
        metavar="PATH",
        help="A folder of pictures, recordings, arrays or texts, a file of arrays, rows or texts, "
        "or a name.",
    ),
]
Weights = Annotated[
    list[str] | None, typer.Option(metavar="FILE", help="Trained weights, once for each model.")
]
Mean = Annotated[
    str | None, typer.Option(metavar="R,G,B", help="Subtracted from inputs inside the model.")
]
Std = Annotated[str | None, typer.Option(metavar="R,G,B", help="What inputs are then divided by.")]
Scores = Annotated[
    str | None, typer.Option(metavar="KEY", help="Which of several outputs has the scores.")
]
Labels = Annotated[
    str | None, typer.Option(metavar="A,B,...", help="The name of each of the model's outputs.")
]
Bounds = Annotated[
    str | None, typer.Option(metavar="LOW,HIGH", help="The inputs' range (0,1), or none.")
]
Eps = Annotated[
    list[str] | None,
    typer.Option(metavar="BUDGET", help="Such as 8/255. Repeat it for several budgets."),
]
Norm = Annotated[str | None, typer.Option(help="linf (the default), l2, l1 or l0.")]
Threats = Annotated[
    list[str] | None,
    typer.Option(
        "--threat", metavar="NAME", help="Another threat: blur, or {name='patch',size=5}."
    ),
]
Task = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="What the outputs mean: see `selfhealing plugins task`."),
]
Tolerance = Annotated[
    float | None,
    typer.Option(metavar="ERROR", help="For a regressor, the largest error that counts as right."),
]
BatchSize = Annotated[int | None, typer.Option(metavar="N", help="Samples per pass.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="The default is 0.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="An option of the model or the data: data.size=32"
    ),
]


class Command(TyperCommand):
    """Refuses repeats that look as if they paired up with those of --eps or --model."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = [argument.partition("=")[0] for argument in args]
        for name in _SINGLE:
            if given.count(name) > 1:
                raise InputError(f"{name} takes one value for the whole run: see `selfhealing run`")
        return super().parse_args(ctx, args)


def model_tables(
    names: list[str],
    weights: list[str] | None,
    mean: str | None,
    std: str | None,
    scores: str | None,
    labels: str | None,
) -> list[dict[str, Any]]:
    """Return each model's table. One model may come with several files of weights."""
    names = names * len(weights) if weights and len(names) == 1 else names
    if weights and len(weights) != len(names):
        raise InputError(f"there are {len(names)} models, but {len(weights)} --weights")
    shared = {"mean": _items(mean), "std": _items(std), "labels": _items(labels)}
    shared["scores"] = scores and toml_value(scores)
    pairs = zip_longest(names, weights or [])
    return [given({"name": name, "weights": file, **shared}) for name, file in pairs]


def one_model(names: list[str], *options: Any) -> dict[str, Any]:
    """Return the table of the only model. The `options` are those of `model_tables`."""
    first, *others = model_tables(names, *options)
    if others:
        raise InputError("this command takes one model: give --model and --weights once")
    return first


def threat_tables(norm: str | None, eps: list[str] | None, threats: list[str] | None) -> list[Any]:
    if norm and not eps:
        raise InputError("--norm needs a budget: add --eps")
    balls = [{"norm": norm or "linf", "eps": toml_value(budget)} for budget in eps or []]
    return [*balls, *map(toml_value, threats or [])]


def task_table(task: str | None, tolerance: float | None) -> Any:
    """Return the task that the two options name together, or None."""
    if tolerance is None:
        return task and toml_value(task)
    if task not in (None, "amounts"):
        raise InputError(f"--tolerance is for the task amounts, not {task}")
    return {"name": "amounts", "tolerance": tolerance}


def bounds_value(bounds: str | None) -> Any:
    return bounds if bounds == "none" else _items(bounds)


def with_changes(settings: dict[str, Any], changes: list[str]) -> dict[str, Any]:
    """Return the settings that were given, with the `changes` of --set. Those undo no option."""
    settings = given(settings)
    for key in {change.partition("=")[0].strip() for change in changes} & settings.keys():
        if settings[key] != []:
            raise InputError(f"--set {key} would undo another option: give one or the other")
    return overridden(settings, changes)


def trained_experiment(settings: dict[str, Any], command: str) -> "Robustness":
    """Check the keys of an experiment whose models must be trained already."""
    from selfhealing.api.data import Model
    from selfhealing.harness.runs.runner import checked_experiment

    experiment: Any = checked_experiment(settings, Path(), "")
    for _, _, setting in experiment.variants:
        untrained = isinstance(setting.model, Model) and not setting.model.trained
        if untrained and setting.trainer is None:
            raise InputError(
                f"this model has no weights, and {command} trains nothing: add --weights"
            )
    checked: Robustness = experiment
    return checked


def single_fit(
    keys: Mapping[str, Any], arguments: Mapping[str, Any], device: str, command: str
) -> "SingleFit":
    """Load the model and the clean data that `keys` name, for `heal` with these `arguments`."""
    from selfhealing.harness.robustness.single_fit import SingleFit
    from selfhealing.harness.runs.runner import usable_device

    keys = {**keys, "threats": [], "seed": arguments.get("seed", 0)}
    return SingleFit.read(trained_experiment(keys, command), usable_device(device), arguments)


def given(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}


def _items(text: str | None) -> Any:
    return text and [item.strip(" '\"") for item in text.strip("[]() ").split(",")]
