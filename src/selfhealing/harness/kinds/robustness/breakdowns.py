"""The report's tables for threats that have parts: a table's columns, and corrupted sets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from selfhealing.harness.evaluation.corruption_plot import corruption_plot
from selfhealing.harness.inputs.threats import threat_name
from selfhealing.harness.kinds.robustness.figures import Row
from selfhealing.harness.report.parts import Section, Table
from selfhealing.harness.report.plots import picture


def breakdowns(rows: Sequence[Row], title: Callable[[Row], str]) -> Iterator[Section]:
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
