"""The plots of an audit's page."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from selfhealing.harness.requirements.audit_gaps import FOUR_FIFTHS
from selfhealing.harness.requirements.group_metrics import RATES, titles
from selfhealing.harness.requirements.verdicts.results import RequirementResult
from selfhealing.harness.runs.pages.parts import Picture
from selfhealing.harness.runs.pages.plots import legend_below, panels, picture

_MOST_LINES = 30
"""More would not be legible. The tables have them all."""
MOST_CURVES = 10
_INCHES_PER_LINE = 0.26
_STYLES = {"met": ("C2", "o"), "undecided": ("C1", "s"), "not met": ("C3", "X")}


def _label_lines(axes: Axes, names: Sequence[str]) -> None:
    labels = [name if len(name) <= 64 else f"{name[:30]}…{name[-33:]}" for name in names]
    axes.set_yticks(range(len(names)), labels)
    axes.set_ylim(len(names) - 0.5, -0.5)


def largest(intervals: pd.DataFrame, count: int) -> list[str]:
    """The titles of the largest groups, in the table's order, or everyone's if there are none."""
    own = intervals.dropna(subset="group") if intervals["group"].notna().any() else intervals
    sizes = own.groupby(titles(own), sort=False)["n"].max()
    return list(sizes.index[sizes.index.isin(sizes[sizes > 0].nlargest(count).index)])


def _dots(axes: Axes, tables: Mapping[str, pd.DataFrame], names: Sequence[str]) -> None:
    """Draw each table's values for the groups of these `names`, the last table in colour."""
    for place, table in enumerate(tables.values()):
        own = table.set_index(titles(table)).reindex(list(names))
        colour = "C0" if place == len(tables) - 1 else "0.55"
        lines = np.arange(len(names)) + 0.3 * (place - (len(tables) - 1) / 2)
        axes.hlines(lines, own["low"], own["high"], color=colour)
        axes.plot(own["value"], lines, "o", color=colour)


def _name_tables(figure: Figure, tables: Mapping[str, pd.DataFrame]) -> None:
    if len(tables) > 1:
        legend_below(
            figure,
            {name.lower(): line for name, line in zip(tables, figure.axes[0].lines, strict=False)},
        )


def metrics(audits: Mapping[str, pd.DataFrame]) -> Picture:
    """Plot the `intervals` of one audit, or of an earlier and a later one."""
    intervals = [*audits.values()][-1]
    names, by_metric = largest(intervals, _MOST_LINES), intervals.groupby("metric", sort=False)
    figure, plots = panels(len(by_metric), columns=3)
    height = (1 + _INCHES_PER_LINE * len(names) * len(audits) ** 0.5) * -(-len(plots) // 3)
    figure.set_size_inches(min(9.8, figure.get_figwidth()), max(height, 2))
    for at, (axes, (metric, found)) in enumerate(zip(plots, by_metric, strict=True)):
        _dots(axes, {name: own[own["metric"] == metric] for name, own in audits.items()}, names)
        if "within" not in found:
            axes.axvline(found["value"].iloc[0], color="0.3", linestyle=":")
        axes.set_title(str(metric), fontsize="medium")
        _label_lines(axes, [""] * len(names) if at % 3 else names)
        axes.locator_params(axis="x", nbins=4)
        if metric in RATES:
            axes.xaxis.set_major_formatter(PercentFormatter(1))
    _name_tables(figure, audits)
    which = f"The {len(names)} largest groups" if len(names) == _MOST_LINES else "Each group"
    line = "" if "within" in intervals else " The dotted line is everyone's value."
    return picture(figure, f"{which}, with 95% intervals.{line}")


def ratios(audits: Mapping[str, pd.DataFrame]) -> Picture:
    names = largest([*audits.values()][-1], _MOST_LINES)
    figure, (axes,) = panels()
    figure.set_size_inches(9.8, 1 + _INCHES_PER_LINE * len(names) * len(audits) ** 0.5)
    _dots(axes, audits, names)
    axes.axvspan(0, FOUR_FIFTHS, color="C3", alpha=0.1, linewidth=0)
    axes.set(xlabel="selection rate over that of the clearly highest group", xlim=(0, None))
    _label_lines(axes, names)
    _name_tables(figure, audits)
    return picture(figure, "The shaded part is below four fifths. Bars are 95% intervals.")


def _legend(figure: Figure, names: Sequence[str]) -> str:
    """Name the first plot's curves, and say whose they are."""
    lines, labels = figure.axes[0].get_lines()[: len(names)], [name[:48] for name in names]
    figure.legend(
        lines, labels, loc="outside lower center", ncols=min(3, len(names)), frameon=False
    )
    return f"the {len(names)} largest groups" if len(names) == MOST_CURVES else "each group"


def thresholds(table: pd.DataFrame, names: Sequence[str]) -> Picture:
    rates, by_title = [each for each in RATES if each in table], table.groupby(titles(table))
    figure, plots = panels(len(rates), columns=3)
    for axes, rate in zip(plots, rates, strict=True):
        for own in map(by_title.get_group, names):
            axes.plot(own["threshold"], own[rate])
        axes.set(xlabel="threshold", ylabel=rate, ylim=(0, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    who = _legend(figure, names)
    return picture(figure, f"The rates of {who}, were scores from the threshold up selected.")


def calibration(table: pd.DataFrame, names: Sequence[str]) -> Picture:
    figure, (axes,) = panels()
    figure.set_size_inches(9.8, 5)
    for own in map(table.groupby(titles(table)).get_group, names):
        (line,) = axes.plot(own["score"], own["value"], "o-", markersize=4)
        axes.vlines(own["score"], own["low"], own["high"], color=line.get_color(), alpha=0.4)
    axes.plot([0, 1], [0, 1], ":", color="0.3")
    axes.set(xlabel="mean score", ylabel="share that is truly positive")
    who = _legend(figure, names)
    return picture(figure, f"Calibration of {who}, with 95% intervals. The dotted line is perfect.")


def constraints(results: Sequence[RequirementResult]) -> list[Picture]:
    """The worst first: by status, and then by the distance from the level."""
    known = [(each, each.held_out) for each in results if each.held_out is not None]
    if not known:
        return []
    known.sort(
        key=lambda pair: (-list(_STYLES).index(pair[0].status), pair[0].level - pair[1].value)
    )
    del known[_MOST_LINES:]
    figure, (axes,) = panels()
    figure.set_size_inches(9.8, 1.3 + _INCHES_PER_LINE * len(known))
    for status, (colour, marker) in _STYLES.items():
        lines = [
            (at, *(end - each.level for end in (found.low, found.value, found.high)))
            for at, (each, found) in enumerate(known)
            if each.status == status
        ]
        if lines:
            places, lows, values, highs = zip(*lines, strict=True)
            axes.hlines(places, lows, highs, color=colour)
            axes.plot(values, places, marker, color=colour, label=status)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_xlabel("value − level")
    _label_lines(axes, [each.name for each, _ in known])
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    caption = "Each constraint holds left of the line. Bars are 95% intervals, taken one at a time."
    return [picture(figure, caption)]
