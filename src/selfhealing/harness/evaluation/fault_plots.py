"""Plots of faults in the weights: the measure against their strength, and the error by layer."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from selfhealing.harness.evaluation.faults import STAGES, Row, fault_title
from selfhealing.harness.runs.pages.plots import (
    as_plain_text,
    legend_below,
    panels,
    wrapped,
)

_COLOURS = dict(zip(STAGES, ("C1", "C0"), strict=True))
_MOST_LABELS, _LONGEST_NAME = 20, 22
_WIDE_RANGE = 30
"""Strengths that span more than this factor get a logarithmic axis."""


def strength_plot(rows: Sequence[Row], healthy: float, measure: str) -> Figure:
    """Plot each fault in a panel. Dots are single draws, and lines join their means."""
    are_shares = rows[0]["are_shares"]
    names = list(dict.fromkeys(row["fault"] for row in rows))
    figure, all_axes = panels(len(names))
    marks = {}
    for axes, name in zip(all_axes, names, strict=True):
        own = sorted((row for row in rows if row["fault"] == name), key=lambda r: r["strength"])
        strengths = [row["strength"] for row in own]
        marks["healthy"] = axes.axhline(healthy, color="grey", linestyle="--")
        for stage in (stage for stage in STAGES if stage in own[0]):
            means, colour = [row[stage]["value"] for row in own], _COLOURS[stage]
            marks[stage] = axes.plot(strengths, means, "o-", color=colour)[0]
            draws = [(row["strength"], one[stage]["value"]) for row in own for one in row["draws"]]
            axes.plot(*zip(*draws, strict=True), ".", color=colour, alpha=0.4)
        if strengths[-1] > _WIDE_RANGE * strengths[0] > 0:
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
        axes.set(xticks=strengths, xlabel=own[0]["option"], ylabel=measure)
        axes.set_title(wrapped(name), fontsize=10)
        axes.set_ylim(0, 1.03 if are_shares else None)
        if are_shares:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend_below(figure, marks)
    return as_plain_text(figure)


def layer_plot(rows: Sequence[Row]) -> Figure:
    """Plot each row's relative error at each site, as the mean over its draws."""
    figure, all_axes = panels(len(rows))
    figure.set_figheight(1.25 * figure.get_figheight())
    marks = {}
    for axes, row in zip(all_axes, rows, strict=True):
        sites = list(row["draws"][0]["state_errors"])
        errors = np.mean([list(draw["state_errors"].values()) for draw in row["draws"]], 0)
        for stage, own in zip(STAGES, errors.T, strict=True):
            marks[stage] = axes.plot(own, ".-", color=_COLOURS[stage])[0]
        places = range(0, len(sites), -(-len(sites) // _MOST_LABELS))
        labels = [_end_of(sites[place]) for place in places]
        axes.set_xticks(places, labels, rotation=90, fontsize=7)
        axes.set(ylim=(0, None), ylabel="relative error")
        axes.set_title(wrapped(fault_title(row)), fontsize=10)
    legend_below(figure, marks)
    return as_plain_text(figure)


def _end_of(name: str) -> str:
    """Return the end of a site's name, which tells it from its neighbours."""
    return name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"
