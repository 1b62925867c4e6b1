"""`selfhealing evaluate`: a robustness experiment without defences, written as options."""

import re
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from selfhealing.api.errors import InputError
from selfhealing.cli import running
from selfhealing.cli.display import Overwrite
from selfhealing.harness.runs.source import overridden, toml_value


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse repeats that look as if they paired up with those of --eps or --model."""
        given = [each.partition("=")[0] for each in args]
        for name in ("--norm", "--mean", "--std", "--scores", "--labels", "--data", "--target"):
            if given.count(name) > 1:
                raise InputError(f"{name} takes one value for the whole run: see `selfhealing run`")
        return super().parse_args(ctx, args)


def evaluate(
    model: Annotated[
        list[str],
        typer.Option(
            metavar="NAME",
            help="file.py:function, a hub name or timm/NAME. Repeat it to compare models.",
        ),
    ],
    data: Annotated[
        str,
        typer.Option(
            metavar="PATH", help="A folder of pictures, a file of arrays, rows or texts, or a name."
        ),
    ],
    eps: Annotated[
        list[str] | None,
        typer.Option(metavar="BUDGET", help="Such as 8/255. Repeat it for several budgets."),
    ] = None,
    norm: Annotated[str | None, typer.Option(help="linf (the default), l2, l1 or l0.")] = None,
    threat: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Another threat: blur, or {name='patch',size=5}."),
    ] = None,
    weights: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Trained weights, once for each model.")
    ] = None,
    mean: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="Subtracted from inputs inside the model.")
    ] = None,
    std: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="What inputs are then divided by.")
    ] = None,
    scores: Annotated[
        str | None, typer.Option(metavar="KEY", help="Which of several outputs has the scores.")
    ] = None,
    labels: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The name of each of the model's outputs.")
    ] = None,
    bounds: Annotated[
        str | None, typer.Option(metavar="LOW,HIGH", help="The inputs' range (0,1), or none.")
    ] = None,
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
    batch_size: Annotated[int | None, typer.Option(metavar="N", help="Samples per pass.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The default is 0.")] = None,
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
    """Measure trained models' clean and robust accuracy. Nothing is trained or healed."""
    if norm and not eps:
        raise InputError("--norm needs a budget: add --eps")
    shared = {"mean": _items(mean), "std": _items(std), "labels": _items(labels)}
    shared |= {"scores": scores and toml_value(scores)}
    tables = [_given({**each, **shared}) for each in _models(model, weights or [])]
    threats = [{"norm": norm or "linf", "eps": toml_value(each)} for each in eps or []]
    settings = {
        "model": tables if tables[1:] else tables[0],
        "data": data,
        "defences": [],
        "threats": [*threats, *map(toml_value, threat or [])] or None,
        "bounds": bounds if bounds == "none" else _items(bounds),
        "target": target and toml_value(target),
        "attacks": attack and [toml_value(each) for each in attack],
        "effort": effort,
        "planted": planted or None,
        "curve": curve or None,
        "batch_size": batch_size,
        "seed": seed,
    }
    changes = running.changes(overrides, samples, save_adversarial)
    for key in {each.partition("=")[0].strip() for each in changes} & _given(settings).keys():
        if key != "defences":
            raise InputError(f"--set {key} would undo another option: give one or the other")
    name = re.sub(r"[^\w.]+", "-", "-".join([*model, Path(data).stem])).strip("-.")[-80:]
    running.execute(
        lambda: _checked(overridden(_given(settings), changes)),
        out or Path("runs", name),
        running.Placement(device, workers, scheduler),
        require,
        against,
        as_json,
        overwrite,
    )


def _checked(settings: dict[str, Any]) -> Any:
    from selfhealing.api.data import Model
    from selfhealing.harness.robustness.experiment import has_default_threats
    from selfhealing.harness.runs.runner import checked_experiment

    if "threats" not in settings and not has_default_threats(settings):
        raise InputError("give a budget, such as --eps 8/255, or a --threat")
    experiment: Any = checked_experiment(settings, Path(), "")
    for _, _, setting in experiment.variants:
        untrained = isinstance(setting.model, Model) and not setting.model.trained
        if untrained and setting.trainer is None:
            raise InputError(
                "this model has no weights, and evaluate trains nothing: add --weights"
            )
    return experiment


def _models(names: list[str], weights: list[str]) -> list[dict[str, Any]]:
    """One model may come with several files of weights, which are then compared."""
    names = names * len(weights) if weights and len(names) == 1 else names
    if weights and len(weights) != len(names):
        raise InputError(f"there are {len(names)} models, but {len(weights)} --weights")
    return [{"name": name, "weights": file} for name, file in zip_longest(names, weights)]


def _items(text: str | None) -> Any:
    return text and [each.strip(" '\"") for each in text.strip("[]() ").split(",")]


def _given(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}
