"""Rates and errors for everyone and for each group, with their 95% intervals."""

from dataclasses import asdict
from math import nan
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.requirements import Task
from selfhealing.harness.core.stats import Interval, Share
from selfhealing.harness.report.parts import Table
from selfhealing.harness.verdicts.intervals import shown
from selfhealing.harness.verdicts.means import mean_interval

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


def group_metrics(task: Task, positive: int | None) -> pd.DataFrame:
    """A row for each metric and group. One that has no rows to be measured on is NaN."""
    groups, records = task.train.groups, list[dict[str, Any]]()
    for metric, (values, counted) in _per_row(task, positive).items():
        for number, name in [(None, None), *enumerate(task.groups)]:
            own = values[
                counted if groups is None or name is None else counted & (groups == number)
            ]
            found = mean_interval(own.double()) if len(own) else Interval(nan, nan, nan, 0)
            records.append({"metric": metric, "group": name, **asdict(found)})
    if not records:
        raise InputError("without y_true, an audit needs `positive`: the class to count")
    return pd.DataFrame(records)


def undefined_notes(intervals: pd.DataFrame) -> list[str]:
    notes = []
    empty = intervals[intervals["n"] == 0].dropna(subset="group")
    for metric, found in empty.groupby("metric", sort=False):
        names = [repr(each) for each in dict.fromkeys(found["group"])]
        who = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
        notes.append(
            f"The {metric} of {who} is undefined, as no row counts towards it, and so are its "
            "difference and ratio."
        )
    return notes


def metrics_table(intervals: pd.DataFrame, rows: "pd.Series[int]") -> Table:
    columns = {"group": [EVERYONE, *rows.index], "rows": [intervals["n"].max(), *rows]}
    columns["rows"] = [f"{each:,}" for each in columns["rows"]]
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
