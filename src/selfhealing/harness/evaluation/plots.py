"""Plots of a result: accuracy by class, by group or by corruption."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from selfhealing.harness.evaluation.breakdown import Part, judged, worst_first
from selfhealing.harness.runs.pages.plots import (
    as_plain_text,
    elided,
    legend_below,
    panels,
    wrapped,
)

MOST_SHOWN = 20
_LONGEST_NAME = 24
_BLUE, _RED = "#56a5d8", "#c0182b"


def breakdown_plot(
    plots: Mapping[str, Sequence[Part]], kind: str, figure_name: str, errors: bool = False
) -> Figure:
    """Plot, for each title, the parts with the worst figures. Worsened ones always show.

    `figure_name` is what the legend calls those figures. They are shares, unless they are `errors`.
    """
    figure, all_axes = panels(len(plots))
    most = min(MOST_SHOWN, max(map(len, plots.values())))
    figure.set_figheight(figure.get_figheight() * max(0.7, 0.35 + most / 16))
    marks: dict[str, Artist] = {}
    for axes, (title, parts) in zip(all_axes, plots.items(), strict=True):
        chosen = sorted(worst_first(parts, errors), key=lambda part: not part.get("worse"))
        shown = worst_first(chosen[:MOST_SHOWN], errors)
        places = np.arange(len(shown))
        value, low, high = (
            np.array([judged(part)[key] for part in shown]) for key in ("value", "low", "high")
        )
        colours = [_RED if part.get("worse") else _BLUE for part in shown]
        axes.barh(
            places,
            value,
            0.7,
            xerr=[value - low, high - value],
            color=colours,
            error_kw={"elinewidth": 0.8},
        )
        marks[figure_name] = Patch(color=_BLUE)
        if _RED in colours:
            marks["significantly worse"] = Patch(color=_RED)
        for key, name, style in (
            ("clean", "clean", "ko"),
            ("baseline", f"baseline, {figure_name}", "C1D"),
        ):
            if key in shown[0] and shown[0][key] is not judged(shown[0]):
                values = [part[key]["value"] for part in shown]
                marks[name] = axes.plot(values, places, style, markersize=4, clip_on=False)[0]
        axes.set_yticks(places, [elided(str(part[kind]), _LONGEST_NAME) for part in shown])
        some = f"{len(shown)} of {len(parts)}" if len(parts) > len(shown) else ""
        axes.set(ylim=(len(shown) - 0.4, -0.6), ylabel=f"{kind} ({some})" if some else kind)
        axes.set_title(wrapped(title), fontsize=10)
        if not errors:
            axes.set_xlim(0, 1)
            axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(marks.values(), marks, loc="outside upper center", ncols=2 * min(2, len(plots)))
    return as_plain_text(figure)


def corruption_plot(models: Mapping[str, Sequence[Mapping[str, Any]]]) -> Figure:
    """Plot accuracy by corruption and by severity, from each named model's `Result.sets`."""
    figure = Figure(figsize=(9.8, 4.2), layout="constrained")
    kinds, severities = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    width = 0.8 / len(models)
    for place, sets in enumerate(models.values()):
        cells = pd.DataFrame(sets)
        means = cells.groupby("corruption", sort=False)["value"].mean()
        kinds.bar(np.arange(len(means)) + width * (place + 0.5) - 0.4, means, width)
        by_level = cells[cells["counted"]].groupby("severity")["value"].mean()
        severities.plot(by_level.index, by_level, "o-")
    names = [str(name).replace("_", " ") for name in means.index]
    kinds.set_xticks(range(len(names)), names, rotation=40, ha="right")
    kinds.set(ylim=(0, 1), ylabel="accuracy")
    kinds.yaxis.set_major_formatter(PercentFormatter(1))
    severities.set(xlabel="severity", xticks=by_level.index)
    legend_below(figure, dict(zip(models, kinds.containers, strict=True)))
    return figure
