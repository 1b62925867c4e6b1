"""A result as a table, for the terminal and for notebooks."""

from selfhealing.harness.evaluation.figures import UNDER_CORRUPTION, Figures
from selfhealing.harness.runs.pages.parts import Table

_NAME_WIDTH = len("oblivious")
_SHARE_WIDTH = 24
"""Room for a share with its interval."""


def figure_rows(figures: Figures, corrupted: bool) -> tuple[list[str], list[list[str]]]:
    """Return the header, and a row for each figure that was measured."""
    shares = {"clean": figures.clean, "oblivious": figures.oblivious, "robust": figures.robust}
    if corrupted:  # every model meets the same copies, so oblivious would repeat robust
        shares = {"clean": shares["clean"], UNDER_CORRUPTION: shares["robust"]}
    if figures.stage == "clean" and figures.baseline:
        shares = {"clean": figures.clean, "baseline": figures.baseline.clean}
    header = ["", f"{figures.criterion.measure} [95% interval]"]
    rows = [
        [name.replace("_", " "), str(share)]
        for name, share in (shares | figures.extras).items()
        if share
    ]
    if second_name := figures.criterion.second_measure:
        second = figures.second_measure
        second[UNDER_CORRUPTION] = second[figures.stage]
        if figures.baseline:
            second["baseline"] = figures.baseline.second_measure[figures.stage]
        header.append(second_name)
        for row in rows:
            row.append(str(second.get(row[0], "")))
    return header, rows


def as_text(table: Table, measure: str, second_measure: str | None) -> str:
    """Lay `table` out in lines. Its columns get titles only if there are two measures."""
    rows = [["", measure, second_measure], *table.rows] if second_measure else table.rows
    width = max(_NAME_WIDTH, *(len(row[0]) for row in rows))
    lines = [
        f"{name:<{width}} {share:<{_SHARE_WIDTH}} {''.join(second)}".rstrip()
        for name, share, *second in rows
    ]
    return "\n".join([*table.verdicts, *lines, *table.notes])


def as_columns(table: Table) -> str:
    """Lay `table` out under its columns' titles."""
    rows = [table.columns, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([*lines, *table.notes])
