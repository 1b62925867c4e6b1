"""Rates and errors for everyone and for each group, with their 95% intervals."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from math import nan

import pandas as pd
import torch
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.requirements import Task
from selfhealing.harness.core.stats import Interval, Share
from selfhealing.harness.requirements.score_metrics import Scored
from selfhealing.harness.requirements.verdicts.intervals import shown
from selfhealing.harness.requirements.verdicts.means import mean_interval
from selfhealing.harness.runs.pages.parts import Table

EVERYONE = "(everyone)"
RATES = (
    "selection rate",
    "error rate",
    "true positive rate",
    "false positive rate",
    "precision",
    "churn",
)


def _per_row(task: Task, positive: int | None) -> dict[str, tuple[Tensor, Tensor]]:
    """For each metric, every row's value and whether the row counts."""
    outputs, truth = task.train.samples.take()
    everyone, labelled = torch.ones(len(truth), dtype=torch.bool), task.train.labelled is None
    if not task.classes:
        errors = outputs[:, 0] - truth
        found = {"mean prediction": outputs[:, 0]}
        if labelled:
            found |= {"mean error": errors, "absolute error": errors.abs()}
            found["squared error"] = errors.square()
        return {name: (values, everyone) for name, values in found.items()}
    said = outputs.argmax(1)
    selected, deserving = said == (positive or 0), truth == (positive or 0)
    rates = {} if positive is None else {"selection rate": (selected, everyone)}
    if labelled:
        rates["error rate"] = (said != truth, everyone)
    if labelled and positive is not None:
        rates["true positive rate"] = (selected, deserving)
        rates["false positive rate"] = (selected, ~deserving)
        rates["precision"] = (deserving, selected)
    if task.train.previous is not None:
        rates["churn"] = (said != task.train.previous, everyone)
    return rates


def slices(task: Task) -> Iterator[tuple[dict[str, str | None], Tensor]]:
    """Everyone's rows and then each group's, with their keys: in each stratum, if there are any."""
    part = task.train
    for stratum, rows in zip(
        task.strata or [None], _split(part.strata, task.strata, len(part)), strict=True
    ):
        where = {} if stratum is None else {"within": stratum}
        yield {**where, "group": None}, rows
        if part.groups is not None:
            own = _split(part.groups[rows], task.groups, len(rows))
            for name, each in zip(task.groups, own, strict=True):
                yield {**where, "group": name}, rows[each]


def _split(numbers: Tensor | None, names: Sequence[str], size: int) -> Sequence[Tensor]:
    if numbers is None:
        return [torch.arange(size)]
    return list(numbers.argsort(stable=True).split(numbers.bincount(minlength=len(names)).tolist()))


def group_metrics(task: Task, positive: int | None, scored: Scored | None) -> pd.DataFrame:
    """A row for each metric and slice. One that has no rows to be measured on is NaN."""
    weights = task.train.weights

    def mean(values: Tensor, counted: Tensor, rows: Tensor) -> Interval | None:
        rows = rows[counted[rows]]
        own = None if weights is None else weights[rows]
        return mean_interval(values[rows].double(), own) if len(rows) else None

    metrics: dict[str, Callable[[Tensor], Interval | None]]
    metrics = {name: partial(mean, *each) for name, each in _per_row(task, positive).items()}
    if not metrics:
        raise InputError("without y_true, an audit needs `positive`: the class to count")
    metrics |= scored.metrics() if scored else {}
    sliced, undefined = list(slices(task)), Interval(nan, nan, nan, 0)
    return pd.DataFrame(
        {"metric": name, **keys, **asdict((metric(rows) if len(rows) else None) or undefined)}
        for name, metric in metrics.items()
        for keys, rows in sliced
    )


def titles(table: pd.DataFrame) -> "pd.Series[str]":
    """Each row's slice, in words."""
    names = table["group"].fillna(EVERYONE).astype(str)
    return names + " in " + table["within"] if "within" in table else names


def undefined_notes(intervals: pd.DataFrame) -> list[str]:
    notes = []
    present = intervals.groupby(titles(intervals))["n"].transform("max") > 0
    empty = intervals[(intervals["n"] == 0) & present].dropna(subset="group")
    for metric, found in empty.groupby("metric", sort=False):
        names = [repr(each) for each in titles(found)]
        who = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
        notes.append(
            f"The {metric} of {who} is undefined, as it lacks the rows for one, and so are its "
            "difference and ratio."
        )
    return notes


def metrics_table(intervals: pd.DataFrame) -> Table:
    sizes = intervals.groupby(titles(intervals), sort=False)["n"].max()
    columns = {"group": list(sizes.index), "rows": [f"{each:,}" for each in sizes]}
    for metric, found in intervals.groupby("metric", sort=False):
        cells = found[["value", "low", "high", "n"]].itertuples(index=False)
        columns[str(metric)] = [
            "undefined"
            if not each[3]
            else str(Share(*each))
            if metric in RATES
            else shown(Interval(*each))
            for each in cells
        ]
    return Table(list(columns), list(zip(*columns.values(), strict=True)))
