"""A paper's table: methods as rows and threats as columns, with the mean over seeds.

Seeds come from a sweep or from several runs; runs that differ in their model, data, attacks or a
defence's settings get rows of their own. A figure that isn't trusted is marked ≤ and is never bold.
`--figure oblivious` replaces `robust`. Retention runs give the loss on the users met, as policies
by dynamics.
"""

import json
from collections.abc import Sequence

import pandas as pd

from selfhealing.api.errors import InputError
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.kinds import kind_named
from selfhealing.harness.runs.pages.parts import Table


def over_seeds(runs: Sequence[StoredRun], figure: str | None) -> pd.DataFrame:
    """A row for each cell: its `method` and `column`, `mean`, `std`, `seeds` and `best`.

    A seed that several runs repeat, as they do the undefended model, counts once, by its lowest.
    """
    kinds = list(dict.fromkeys(run.results["kind"] for run in runs))
    if kinds[1:] or (scores_of := kind_named(kinds[0]).scores) is None:
        raise InputError(
            f"--paper takes robustness runs or retention runs, not {' with '.join(kinds)}"
        )
    scores = pd.DataFrame(
        {**vars(score), "run": run.name, "settings": json.dumps(score.settings, sort_keys=True)}
        for run in runs
        for score in scores_of(run, figure)
    )
    scores["method"] = _distinct_names(scores)
    shared = {"trusted": ("trusted", "all"), "share": ("share", "all")}
    seeds = scores.groupby(["method", "column", "seed"], sort=False).agg(
        value=("value", "min"), **shared
    )
    cells = (
        seeds.groupby(["method", "column"], sort=False)
        .agg(mean=("value", "mean"), std=("value", "std"), seeds=("value", "size"), **shared)
        .reset_index()
    )
    merit = (
        cells["mean"]
        .round(3)
        .where(cells["share"], -cells["mean"].round(3))
        .where(cells["trusted"])
    )
    return cells.assign(best=merit == merit.groupby(cells["column"]).transform("max"))


def _distinct_names(scores: pd.DataFrame) -> "pd.Series[str]":
    """Where one name stands for several settings, the model or else the run tells them apart."""
    names = scores["method"]
    if scores["model"].nunique() > 1:
        names = scores["model"] + ": " + names
    first_run = scores.groupby([names, "settings"])["run"].transform("first")
    shared = scores.groupby(names)["settings"].transform("nunique") > 1
    return names.where(~shared, names + " (" + first_run + ")")


def paper_table(cells: pd.DataFrame, figure: str | None) -> Table:
    methods, columns = (list(cells[key].unique()) for key in ("method", "column"))
    rows, bold = [[method, *["–"] * len(columns)] for method in methods], set()
    for cell in cells.to_dict("records"):
        row, column = methods.index(cell["method"]), 1 + columns.index(cell["column"])
        figures = (cell["mean"], cell["std"])[: cell["seeds"]]
        text = " ± ".join(f"{100 * x:.1f}" if cell["share"] else f"{x:.3f}" for x in figures)
        rows[row][column] = text if cell["trusted"] else f"≤ {text}"
        bold |= {(row, column)} if cell["best"] else set()
    seeds = " to ".join(map(str, sorted({cells["seeds"].min(), cells["seeds"].max()})))
    what = f"{(figure or 'robust').capitalize()} figures in %" if cells["share"].all() else "Loss"
    if columns == ["clean"]:  # runs without a threat
        what = "Figures in %" if cells["share"].all() else "Mean error"
    over = "one seed" if seeds == "1" else f"mean ± standard deviation over {seeds} seeds"
    notes = [f"{what}: {over}. The best of each column is bold."]
    notes += ["A figure with ≤ isn't trusted, and may be too high."] * (not cells["trusted"].all())
    return Table(["method", *columns], rows, notes, bold=bold)


def wide(cells: pd.DataFrame) -> pd.DataFrame:
    """For CSV: a row for each method, with unrounded columns such as "clean mean"."""
    keys = ["mean", "std", "seeds", "best", "trusted"]
    table = cells.pivot(index="method", columns="column", values=keys).loc[cells["method"].unique()]
    found = {f"{name} {key}": table[key, name] for name in cells["column"].unique() for key in keys}
    return pd.DataFrame(found).reset_index()
