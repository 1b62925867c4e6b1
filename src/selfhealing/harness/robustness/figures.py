"""The plots of a robustness report, drawn from the rows of results.json."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from selfhealing.harness.evaluation.figures import UNDER_CORRUPTION
from selfhealing.harness.inputs.threats import threat_name
from selfhealing.harness.robustness.experiment import UNDEFENDED
from selfhealing.harness.runs.pages.plots import legend_below, panels, wrapped

Row = Mapping[str, Any]
NUMBERS = {"clean": "#9aa3b2", "oblivious": "#e69f00", "robust": "#0072b2"}


def without_attacker(rows: Iterable[Row]) -> bool:
    """Whether every threat of the rows is a corruption."""
    return all(row["corrupted"] for row in rows if row["threat"])


def without_threat(rows: Iterable[Row]) -> bool:
    """Whether the data was only scored as it is."""
    return not any(row["threat"] for row in rows)


def is_error(row: Row) -> bool:
    """Whether the row's figures are errors in the labels' units, and no shares."""
    return "error" in row


def number_names(rows: Iterable[Row]) -> dict[str, str]:
    """Return what to call each number that is shown. Under corruption, two of them are one."""
    rows = list(rows)
    if without_threat(rows):
        return {"clean": rows[0]["measure"]}
    if without_attacker(rows):
        return {"clean": "clean", "robust": UNDER_CORRUPTION}
    return {number: number for number in NUMBERS}


def _by_threat(rows: Sequence[Row]) -> tuple[Figure, list[tuple[Axes, list[Row]]]]:
    names = list(dict.fromkeys(threat_name(row["threat"]) for row in rows))
    figure, axes = panels(len(names))
    for each, name in zip(axes, names, strict=True):
        each.set_title(wrapped(name))
    groups = [[row for row in rows if threat_name(row["threat"]) == name] for name in names]
    return figure, list(zip(axes, groups, strict=True))


def three_numbers(rows: Sequence[Row]) -> Figure:
    figure, groups = _by_threat(rows)
    figure.set_figheight(figure.get_figheight() * max(1, max(len(own) for _, own in groups) / 5.5))
    defended = any(row["defence"] != UNDEFENDED for row in rows)
    shown = {
        key: name for key, name in number_names(rows).items() if defended or key != "oblivious"
    }
    for axes, group in groups:
        measured = {number: name for number, name in shown.items() if number in group[0]}
        for offset, (number, name) in enumerate(measured.items()):
            value, low, high = (
                np.array([r[number][k] for r in group]) for k in ("value", "low", "high")
            )
            places = np.arange(len(group)) + 0.27 * (offset - (len(measured) - 1) / 2)
            errors = [value - low, high - value]
            axes.barh(places, value, 0.25, xerr=errors, color=NUMBERS[number], label=name)
        axes.set_yticks(range(len(group)), [wrapped(row["name"], 24) for row in group])
        axes.set_xlabel(group[0]["measure"])
        if not is_error(group[0]):
            axes.set_xlim(0, 1)
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.invert_yaxis()
    if len(shown) > 1:
        fullest = max((axes for axes, _ in groups), key=lambda axes: len(axes.containers))
        figure.legend(*fullest.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def curves(rows: Sequence[Row]) -> Figure:
    figure, groups = _by_threat(rows)
    names, lines = list(dict.fromkeys(row["name"] for row in rows)), {}
    for axes, group in groups:
        for row in group:
            eps, shares = row["curve"]["eps"], row["curve"]["robust"]
            place = names.index(row["name"])
            style: dict[str, Any] = {
                "color": f"C{place}",
                "linestyle": ("-", "--", "-.")[place // 10 % 3],
            }
            lines[row["name"]] = axes.plot(eps, [share["value"] for share in shares], **style)[0]
            low, high = ([share[end] for share in shares] for end in ("low", "high"))
            axes.fill_between(eps, low, high, color=f"C{place}", alpha=0.15, linewidth=0)
        axes.axvline(eps[len(eps) // 2], color="grey", linestyle=":")
        axes.set(ylim=(0, 1), xlabel="budget", ylabel="accuracy under adaptive attack")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend_below(figure, lines)
    return figure


def radar(rows: Sequence[Row]) -> Figure:
    """The dissertation's Figure 3.4, once by its protocol and once under adaptive attack."""
    threats = list(dict.fromkeys(threat_name(row["threat"]) for row in rows))
    angles = np.linspace(0, 2 * np.pi, len(threats) + 2)
    figure = Figure(figsize=(9.8, 5), layout="constrained")
    names = list(dict.fromkeys(row["name"] for row in rows))
    titles = {key: title for key, title in number_names(rows).items() if key != "clean"}
    plots = figure.subplots(1, len(titles), subplot_kw={"polar": True}, squeeze=False)[0]
    for axes, number in zip(plots, titles, strict=True):
        for name in names:
            own = {threat_name(row["threat"]): row for row in rows if row["name"] == name}
            clean = next(iter(own.values()))["clean"]["value"]
            values = [
                own[threat][number]["value"] if threat in own else np.nan for threat in threats
            ]
            axes.plot(angles, [clean, *values, clean], "o-", markersize=3)
        axes.set_xticks(angles[:-1], ["clean", *(wrapped(each, 16) for each in threats)])
        axes.tick_params(axis="x", pad=12)
        axes.set(ylim=(0, 1), title=titles[number])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend_below(figure, dict(zip(names, axes.lines, strict=True)))
    return figure


def sweep(rows: Sequence[Row]) -> Figure:
    """The three numbers against the one swept key, a plot per defence and threat."""
    (key,) = rows[0]["sweep"]
    # When the threat itself is swept, its rows belong to one plot.
    labels = [
        (r["defence"], "" if key.startswith("threats") else threat_name(r["threat"])) for r in rows
    ]
    series = {
        each: [r for r, own in zip(rows, labels, strict=True) if own == each] for each in labels
    }
    shown = [each for each in series if each[0] != UNDEFENDED] or list(series)
    figure, axes = panels(len(shown))
    for each, (defence, threat) in zip(axes, shown, strict=True):
        for who, style in {UNDEFENDED: "--", defence: "o-"}.items():
            along = series[who, threat]
            for number, name in number_names(rows).items():
                if number not in along[0]:
                    continue
                points = sorted((row["sweep"][key], row[number]["value"]) for row in along)
                each.plot(
                    *zip(*points, strict=True),
                    style,
                    color=NUMBERS[number],
                    label=name if who == defence else None,
                )
        if losses := sorted(
            (r["sweep"][key], r["reconstruction"])
            for r in series[defence, threat]
            if "reconstruction" in r
        ):
            twin = each.twinx()
            twin.plot(*zip(*losses, strict=True), "s:", color="#cc3311", markersize=4)
            twin.set_ylim(0, None)
            twin.set_ylabel("reconstruction loss", color="#cc3311")
        each.set(title=wrapped(f"{defence} {threat}"), xlabel=key, ylim=(0, 1))
        each.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def layer_errors(rows: Sequence[Row]) -> Figure:
    figure, axes = panels(len(rows))
    series = {
        "uncontrolled": ("no control", NUMBERS["clean"]),
        "oblivious": ("controlled, oblivious attack", NUMBERS["oblivious"]),
        "adaptive": ("controlled, adaptive attack", NUMBERS["robust"]),
        "predicted": ("predicted by Theorem 4.2.1", "#009e73"),
    }
    for each, row in zip(axes, rows, strict=True):
        for key, (label, colour) in series.items():
            if key in row["layers"] and not (key == "adaptive" and row["corrupted"]):
                shown = label.split(",")[0] if row["corrupted"] else label
                each.plot(row["layers"][key], "o-", color=colour, label=shown)
        sites = [".".join(name.split(".")[-2:]) for name in row["layers"]["sites"]]
        each.set_xticks(range(len(sites)), sites, rotation=30, ha="right")
        each.set_title(wrapped(f"{row['name']}, {threat_name(row['threat'])}"), fontsize=10)
        each.set(ylim=(0, None), ylabel="relative error")
    figure.legend(
        *axes[0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=min(4, 2 * len(rows)),
    )
    return figure
