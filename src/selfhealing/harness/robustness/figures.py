"""The plots of a robustness report, drawn from the rows of results.json."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from selfhealing.harness.evaluation.shards import threat_name
from selfhealing.harness.report.plots import panels

Row = Mapping[str, Any]
NUMBERS = {"clean": "#9aa3b2", "oblivious": "#e69f00", "robust": "#0072b2"}


def _by_threat(rows: Sequence[Row]) -> tuple[Figure, list[tuple[Axes, list[Row]]]]:
    names = list(dict.fromkeys(threat_name(row["threat"]) for row in rows))
    figure, axes = panels(len(names))
    for each, name in zip(axes, names, strict=True):
        each.set_title(name)
    groups = [[row for row in rows if threat_name(row["threat"]) == name] for name in names]
    return figure, list(zip(axes, groups, strict=True))


def three_numbers(rows: Sequence[Row]) -> Figure:
    figure, groups = _by_threat(rows)
    for axes, group in groups:
        for offset, (number, colour) in enumerate(NUMBERS.items()):
            value, low, high = (
                np.array([r[number][k] for r in group]) for k in ("value", "low", "high")
            )
            places = np.arange(len(group)) + 0.27 * (offset - 1)
            axes.barh(
                places, value, 0.25, xerr=[value - low, high - value], color=colour, label=number
            )
        axes.set_yticks(range(len(group)), [row["defence"] for row in group])
        axes.set(xlim=(0, 1), xlabel="accuracy")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.invert_yaxis()
    figure.legend(*groups[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def curves(rows: Sequence[Row]) -> Figure:
    figure, groups = _by_threat(rows)
    for axes, group in groups:
        lines = []
        for row in group:
            eps, shares = row["curve"]["eps"], row["curve"]["robust"]
            lines += axes.plot(eps, [share["value"] for share in shares])
            low, high = ([share[end] for share in shares] for end in ("low", "high"))
            axes.fill_between(eps, low, high, color=lines[-1].get_color(), alpha=0.15, linewidth=0)
        axes.axvline(group[0]["threat"]["eps"], color="grey", linestyle=":")
        axes.set(ylim=(0, 1), xlabel="budget", ylabel="accuracy under adaptive attack")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(lines, [row["defence"] for row in group])
    return figure


def layer_errors(rows: Sequence[Row]) -> Figure:
    figure, axes = panels(len(rows))
    series = {
        "uncontrolled": ("no control", NUMBERS["clean"]),
        "oblivious": ("controlled, oblivious attack", NUMBERS["oblivious"]),
        "adaptive": ("controlled, adaptive attack", NUMBERS["robust"]),
    }
    for each, row in zip(axes, rows, strict=True):
        for key, (label, colour) in series.items():
            if key != "adaptive" or "norm" in row["threat"]:
                each.plot(row["layers"][key], "o-", color=colour, label=label)
        sites = row["layers"]["sites"]
        each.set_xticks(range(len(sites)), sites, rotation=30, ha="right")
        each.set_title(f"{row['defence']}, {threat_name(row['threat'])}")
        each.set(ylim=(0, None), ylabel="relative error")
    figure.legend(
        *axes[0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=min(3, 2 * len(rows)),
    )
    return figure


def gallery(
    found: Mapping[str, Tensor], classes: Sequence[str], bounds: Sequence[float] | None
) -> Figure:
    """A column per sample. Each picture's title is the prediction for it, in red if wrong."""
    strips = [("clean", "clean", "labels")]
    for attack in ("oblivious", "adaptive"):
        if attack == "oblivious" or not found["adaptive"].equal(found["oblivious"]):
            strips.append((f"{attack} attack", attack, f"{attack} prediction"))
            healed = f"{attack} healed" if f"{attack} healed" in found else attack
            strips.append(("healed", healed, f"{attack} healed prediction"))
    labels = found["labels"].tolist()
    low, high = bounds or map(float, found["clean"].aminmax())
    figure = Figure(figsize=(0.5 + 1.05 * len(labels), 1.25 * len(strips)), layout="constrained")
    grid = figure.subplots(len(strips), len(labels), squeeze=False)
    for strip, (title, images, guesses) in zip(grid, strips, strict=True):
        strip[0].set_ylabel(title, fontsize=8)
        for axes, image, guess, label in zip(
            strip, found[images], found[guesses].tolist(), labels, strict=True
        ):
            pixels = ((image.float() - low) / (high - low)).clamp(0, 1)
            pixels = pixels.movedim(0, -1).squeeze(-1) if pixels.ndim == 3 else pixels
            axes.imshow(pixels, cmap="gray", vmin=0, vmax=1)
            name = classes[guess] if guess < len(classes) else f"other ({guess})"
            axes.set_title(name[:14], fontsize=8, color="black" if guess == label else "#c0182b")
            axes.set(xticks=[], yticks=[])
    return figure
