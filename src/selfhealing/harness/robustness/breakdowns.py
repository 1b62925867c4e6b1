"""The report's figures by class or group, by a table's column and by corruption."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from statistics import fmean
from typing import Any

from selfhealing.harness.core.stats import Share
from selfhealing.harness.evaluation.breakdown import PARTS, judged, worst_first
from selfhealing.harness.evaluation.figures import figure_name
from selfhealing.harness.evaluation.plots import breakdown_plot, corruption_plot
from selfhealing.harness.inputs.threats import threat_name
from selfhealing.harness.robustness.experiment import UNDEFENDED
from selfhealing.harness.robustness.figures import Row, number_names, without_attacker
from selfhealing.harness.runs.pages.parts import Section, Table
from selfhealing.harness.runs.pages.plots import picture

_MOST_PLOTS = 4


def breakdowns(rows: Sequence[Row], title: Callable[[Row], str]) -> Iterator[Section]:
    # Rows with and without a threat show different figures, so they never share a plot.
    alike = [[row for row in rows if bool(row["threat"]) == wanted] for wanted in (True, False)]
    for kind, some in product(PARTS, alike):
        if split := {title(row): row for row in some if len(row.get(f"by_{kind}", ())) > 1}:
            yield _by_part(split, kind)
    if tables := [_changes(row, title(row)) for row in rows if "changes" in row]:
        text = "How the samples that were broken changed, in each column's own units. The judge "
        yield Section("Changes by column", f"{text}allows no other column to change.", tables)
    if tables := [_corruptions(row, title(row)) for row in rows if "sets" in row]:
        text = "Plain accuracy at each severity. Corruptions marked * stay out of the overall mean."
        by_threat: dict[str, dict[str, Any]] = {}
        for row in (row for row in rows if "sets" in row):
            by_threat.setdefault(threat_name(row["threat"]), {})[row["name"]] = row["sets"]
        plots = [picture(corruption_plot(models), name) for name, models in by_threat.items()]
        yield Section("Accuracy by corruption", text, tables, pictures=plots)


def _by_part(rows: Mapping[str, Row], kind: str) -> Section:
    """A defence's plot shows the undefended model too. Rows with worsened parts come first."""
    split = {name: row[f"by_{kind}"] for name, row in rows.items()}
    plotted = [name for name, row in rows.items() if row["defence"] != UNDEFENDED] or list(rows)
    plotted.sort(key=lambda name: judged(rows[name])["value"])
    plotted.sort(key=lambda name: not any(each.get("worse") for each in split[name]))
    numbers = number_names(rows.values())
    shown = {name: split[name] for name in plotted[:_MOST_PLOTS]}
    stage = "robust" if "robust" in numbers else "clean"
    plot = breakdown_plot(shown, kind, numbers[stage])
    figure = figure_name("accuracy", without_attacker(rows.values()), stage)
    caption = f"{figure.capitalize()}, the lowest first, with its 95% interval."
    caption += f" These are the weakest {_MOST_PLOTS} of {len(plotted)} rows." * (
        len(plotted) > _MOST_PLOTS
    )
    tables = []
    for name in rows:
        parts = worst_first(split[name])
        keys = [key for key in numbers if key in parts[0]]
        cells = [
            [str(each[kind]), str(judged(each)["n"]), *(str(Share(**each[k])) for k in keys)]
            for each in parts
        ]
        header = [kind, "samples", *(numbers[key] for key in keys)]
        tables.append(Table(header, cells, heading=[name], folded=True))
    return Section(f"Accuracy by {kind}", tables=tables, pictures=[picture(plot, caption)])


def _changes(row: Row, title: str) -> Table:
    def how(change: Mapping[str, Any]) -> str:
        if "median" in change:
            return f"{change['min']:+.4g} to {change['max']:+.4g}, median {change['median']:+.4g}"
        return ", ".join(f"to {name} ({count})" for name, count in change.get("to", {}).items())

    cells = [[c["column"], f"{c['changed']} of {c['of']}", how(c)] for c in row["changes"]]
    return Table(["column", "changed in", "change"], cells, heading=[title])


def _corruptions(row: Row, title: str) -> Table:
    by_name: dict[str, dict[int, float]] = {}
    for each in row["sets"]:
        name = each["corruption"] + ("" if each["counted"] else " *")
        by_name.setdefault(name, {})[each["severity"]] = each["value"]
    levels = sorted(next(iter(by_name.values())))
    cells = [
        [name, *(f"{values[level]:.1%}" for level in levels), f"{fmean(values.values()):.1%}"]
        for name, values in by_name.items()
    ]
    return Table(["corruption", *map(str, levels), "mean"], cells, heading=[title])
