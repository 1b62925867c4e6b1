"""Accuracy by class or by group."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from selfhealing.harness.evaluation.breakdown import Part, lowest_first
from selfhealing.harness.runs.pages.plots import as_plain_text, elided, panels, wrapped

MOST_SHOWN = 20
_LONGEST_NAME = 24


def breakdown_plot(plots: Mapping[str, Sequence[Part]], kind: str, figure_name: str) -> Figure:
    """A plot for each title, of the parts with the lowest `robust`. Worsened ones always show.

    `figure_name` is what the legend calls `robust`.
    """
    figure, every = panels(len(plots))
    most = min(MOST_SHOWN, max(map(len, plots.values())))
    figure.set_figheight(figure.get_figheight() * max(0.7, 0.35 + most / 16))
    marks: dict[str, Artist] = {}
    for axes, (title, parts) in zip(every, plots.items(), strict=True):
        chosen = sorted(lowest_first(parts), key=lambda part: not part.get("worse"))[:MOST_SHOWN]
        shown = lowest_first(chosen)
        places = np.arange(len(shown))
        value, low, high = (
            np.array([p["robust"][k] for p in shown]) for k in ("value", "low", "high")
        )
        colours = ["#c0182b" if part.get("worse") else "#56a5d8" for part in shown]
        axes.barh(
            places,
            value,
            0.7,
            xerr=[value - low, high - value],
            color=colours,
            error_kw={"elinewidth": 0.8},
        )
        marks[figure_name] = Patch(color="#56a5d8")
        if "#c0182b" in colours:
            marks["significantly worse"] = Patch(color="#c0182b")
        for key, name, style in (
            ("clean", "clean", "ko"),
            ("baseline", f"baseline, {figure_name}", "C1D"),
        ):
            if key in shown[0]:
                values = [part[key]["value"] for part in shown]
                marks[name] = axes.plot(values, places, style, markersize=4, clip_on=False)[0]
        axes.set_yticks(places, [elided(str(part[kind]), _LONGEST_NAME) for part in shown])
        some = f"{len(shown)} of {len(parts)}" if len(parts) > len(shown) else ""
        axes.set(
            xlim=(0, 1), ylim=(len(shown) - 0.4, -0.6), ylabel=f"{kind} ({some})" if some else kind
        )
        axes.set_title(wrapped(title), fontsize=10)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(marks.values(), marks, loc="outside upper center", ncols=2 * min(2, len(plots)))
    return as_plain_text(figure)
