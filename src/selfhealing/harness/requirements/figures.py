"""The plots of a requirements run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from selfhealing.harness.requirements.navigation.grid import MOVES
from selfhealing.harness.runs.pages.parts import Picture
from selfhealing.harness.runs.pages.plots import legend_below, panels, picture, wrapped

Row = Mapping[str, Any]


def title(row: Row) -> str:
    return f"{row['trainer']}, {row['data']} planted" if row["data"] else str(row["trainer"])


def tightest(row: Row) -> Row:
    """Of the constraints with the worst status, the one with the least slack in training."""

    def badness(each: Row) -> tuple[int, float]:
        rank = {"met": 0, "undecided": 1}.get(each["status"], 2)
        return rank, each["train"]["value"] - each["level"] if each["train"] else -np.inf

    found: Row = max(row["requirements"], key=badness)
    return found


def _legend(figure: Figure, axes: Axes) -> None:
    marks, names = axes.get_legend_handles_labels()
    legend_below(figure, dict(zip(names, marks, strict=True)))


def over_time(row: Row, history: Mapping[str, Any]) -> Picture:
    figure, (left, right) = panels(2)
    table = pd.DataFrame(history)
    order = table.groupby("requirement")["multiplier"].max().sort_values(ascending=False)
    for rank, (name, most) in enumerate(order.items()):
        own = table[table["requirement"] == name]
        named = rank < 8 and (most > 0 or not rank)
        style: dict[str, Any] = {"color": f"C{rank}"} if named else {"color": "0.8", "zorder": 1}
        left.plot(own["epoch"], own["slack"], **style)
        right.plot(own["epoch"], own["multiplier"], label=str(name) if named else None, **style)
    left.axhline(0, color="black", linewidth=0.8)
    for axes, name in ((left, "value − level"), (right, "multiplier")):
        axes.set(xlabel="iteration" if "reward" in row else "epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if row.get("epoch"):
            axes.axvline(row["epoch"], color="0.4", linestyle=":")
    _legend(figure, right)
    returned = " The dotted line is the epoch returned." if row.get("epoch") else ""
    return picture(figure, f"{title(row)}: a constraint is met below 0.{returned}")


def _scatter(axes: Axes, rows: Sequence[Row], points: Sequence[tuple[float, float]]) -> None:
    placed = list(zip(rows, points, strict=True))
    for curve, style in (("penalties", "o--"), ("levels", "s-")):
        on = [(row, point) for row, point in placed if row["curve"] == curve]
        if on:
            colour = "0.5" if curve == "penalties" else "C0"
            line = np.array([point for _, point in on]).T
            axes.plot(*line, style, color=colour, markersize=4, label=curve)
        for row, point in on:
            text = row["trainer"].split()[-1].replace("unconstrained", "0")
            axes.annotate(text, point, xytext=(3, 3), textcoords="offset points", fontsize=7)
    for at, (row, point) in enumerate(each for each in placed if not each[0]["curve"]):
        axes.plot(*point, "*D^vPX"[at % 6], color=f"C{at + 1}", markersize=9, label=row["trainer"])


def trade_off(rows: Sequence[Row]) -> Picture:
    """Quality against the value of the constraint nearest to, or furthest over, its level."""
    figure, plots = panels(2)
    for axes, part in zip(plots, ("train", "held_out"), strict=True):
        points = []
        for row in rows:
            known = [each for each in row["requirements"] if each[part]] or [
                {part: {"value": np.nan}, "level": 0}
            ]
            worst = max(known, key=lambda each: each[part]["value"] - each["level"])
            quality = row["reward"] if "reward" in row else row["accuracy"][part]
            points.append((worst[part]["value"], quality["value"]))
        _scatter(axes, rows, points)
        axes.axvline(tightest(rows[0])["level"], color="black", linewidth=0.8)
        values = [x for x, _ in points]
        if min(values) > 0 and max(values) > 30 * min(values):
            axes.set_xscale("log")
        axes.set(
            xlabel="the worst constraint's value",
            ylabel="reward" if "reward" in rows[0] else "accuracy",
        )
        axes.set_title("training" if part == "train" else "held out", fontsize="medium")
    _legend(figure, plots[0])
    planted = f" With {rows[0]['data']} planted." if rows[0]["data"] else ""
    return picture(
        figure, f"The vertical line is the level. Numbers are weights or levels.{planted}"
    )


def under_attack(rows: Sequence[Row]) -> Picture:
    kinds = [key for key in ("robust", "probabilistic") if rows[0]["attack"].get(key)]
    figure, plots = panels(len(kinds))
    for axes, key in zip(plots, kinds, strict=True):
        _scatter(
            axes, rows, [(r["attack"][key]["value"], r["attack"]["clean"]["value"]) for r in rows]
        )
        axes.set(xlabel=f"{key} accuracy", ylabel="clean accuracy")
    _legend(figure, plots[0])
    return picture(figure, "Held-out accuracy with and without perturbations.")


def multipliers(rows: Sequence[Row]) -> Picture:
    figure, plots = panels(len(rows))
    for axes, row in zip(plots, rows, strict=True):
        ranked = sorted(row["requirements"], key=lambda each: each["multiplier"])[-12:]
        names = [wrapped(each["name"], 30) for each in ranked]
        axes.barh(range(len(names)), [each["multiplier"] for each in ranked], tick_label=names)
        axes.set(xlabel="multiplier")
        axes.set_title(wrapped(title(row)), fontsize="medium")
    return picture(figure, "The larger its multiplier, the more loss a constraint costs.")


def gallery(images: Tensor, samples: Sequence[Row]) -> Picture:
    figure, plots = panels(len(samples), columns=6)
    figure.set_size_inches(1.6 * min(6, len(samples)), 1.9 * -(-len(samples) // 6))
    for axes, image, sample in zip(plots, images, samples, strict=False):
        image = image.reshape(-1, *image.shape[-2:])
        image = (image - image.min()) / (image.max() - image.min() + 1e-12)
        axes.imshow(image.movedim(0, -1) if len(image) == 3 else image.mean(0), cmap="gray")
        axes.set_title(f"{sample['label']}\nλ = {sample['multiplier']:.3g}", fontsize="small")
        axes.set_axis_off()
    return picture(figure, "The training images with the largest multipliers.")


def routes(grid: Sequence[str], policies: Mapping[str, Row]) -> Picture:
    figure, plots = panels(len(policies))
    down, across = np.indices((len(grid), len(grid[0])))
    for axes, (name, each) in zip(plots, policies.items(), strict=True):
        visits = np.reshape(each["visits"], (*down.shape, 4))
        axes.imshow(visits.sum(2), cmap=colormaps["Blues"], vmin=0, vmax=1.6)
        for (rows, columns), taken in zip(MOVES, np.moveaxis(visits, 2, 0), strict=True):
            often = taken > 0.02
            arrows = [step * np.sqrt(taken[often].clip(max=1)) for step in (columns, rows)]
            axes.quiver(
                across[often], down[often], *arrows, angles="xy", scale_units="xy", scale=1.3
            )
        for row, column in np.ndindex(down.shape):
            if (mark := grid[row][column]) != ".":
                colour = "green" if mark in "SG" else "firebrick"
                axes.text(
                    column, row + 0.3, mark, color=colour, ha="center", weight="bold", size=14
                )
        axes.set(title=name, xticks=[], yticks=[])
    return picture(figure, "How often each policy visits a cell, and which way it leaves.")
