"""`audit`: judging any model's predictions against requirements, with no training."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from selfhealing._registry.constraints import constraints_of
from selfhealing._registry.lookup import describe
from selfhealing._tables.encoding import both_classes, usual_positive
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.measurement import measured
from selfhealing.api.options import parse
from selfhealing.api.requirements import Constraint, Part, Task, squared_error
from selfhealing.harness.kinds.requirements import audit_plots
from selfhealing.harness.kinds.requirements.group_metrics import (
    group_metrics,
    metrics_table,
    undefined_notes,
)
from selfhealing.harness.kinds.requirements.held_out import one_each, people_of, repeats_note
from selfhealing.harness.kinds.requirements.labels_and_groups import (
    as_column,
    check_order,
    class_numbers,
    group_numbers,
)
from selfhealing.harness.kinds.requirements.result import ROUNDING, positive_notes
from selfhealing.harness.report.page import table_html, write_page
from selfhealing.harness.report.parts import Section, Table
from selfhealing.harness.verdicts.decisions import Guarantee
from selfhealing.harness.verdicts.evidence import constraint_results
from selfhealing.harness.verdicts.results import RequirementResult, Verdicts, result_table

_MOST_CLASSES = 100
"""Whole numbers with more values than this are amounts, and other labels are refused."""


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Verdicts):
    """Rates and errors by group, and whether each requirement holds on new rows."""

    requirements: list[RequirementResult]
    """One for each constraint, whose `held_out` is its value on the audited rows."""
    intervals: pd.DataFrame
    """`value`, `low`, `high` and `n` for each `metric` and `group`. Everyone's group is None."""
    rows: "pd.Series[int]"
    """The size of each group."""
    confidence: float | None
    notes: Sequence[str]

    @property
    def by_group(self) -> pd.DataFrame:
        """A row for each group and a column for each metric, as in fairlearn's MetricFrame."""
        values = self.intervals.dropna(subset="group").pivot(
            index="group", columns="metric", values="value"
        )
        return values.loc[self.rows.index, self.overall.index]

    @property
    def overall(self) -> "pd.Series[float]":
        return self.intervals[self.intervals["group"].isna()].set_index("metric")["value"]

    def difference(self) -> "pd.Series[float]":
        """Each metric's highest group less its lowest, or NaN if a group has no value."""
        return self.by_group.max(skipna=False) - self.by_group.min(skipna=False)

    def ratio(self) -> "pd.Series[float]":
        """Each metric's lowest group over its highest, or NaN if a group has no value."""
        return self.by_group.min(skipna=False) / self.by_group.max(skipna=False)

    def summary(self) -> dict[str, Any]:
        """Everything, as JSON values."""
        cells = self.intervals.astype(object).where(self.intervals.notna(), None)
        return {
            **{key: getattr(self, key) for key in ("met", "status", "verdict", "confidence")},
            "requirements": [asdict(each) for each in self.requirements],
            "rows": self.rows.to_dict(),
            "metrics": cells.to_dict("records"),
        }

    def tables(self) -> list[Table]:
        """The groups' metrics, and then the requirements if there are any."""
        groups = metrics_table(self.intervals, self.rows)
        if not self.requirements:
            return [replace(groups, notes=self.notes)]
        cells = result_table(self.requirements).rename(columns={"held out": "value"})
        return [groups, Table(list(cells.columns), cells.to_numpy().tolist(), [self.verdict])]

    def report(
        self, path: str | PathLike[str], title: str = "Audit", overwrite: bool = False
    ) -> None:
        """Write one HTML page. An earlier one is kept under a number, unless `overwrite`."""
        groups, *judged = self.tables()
        sections = [
            Section(
                "Requirements",
                self.verdict,
                [replace(each, notes=())],
                audit_plots.constraints(self.requirements),
            )
            for each in judged
        ]
        text, plot = "Brackets are 95% intervals.", audit_plots.metrics(self.intervals, self.rows)
        sections.append(Section("By group", text, [groups], [plot]))
        write_page(Path(path).expanduser(), title, sections, overwrite)

    def __repr__(self) -> str:
        lines = []
        for table in self.tables():
            cells = pd.DataFrame(table.rows, columns=list(table.columns))
            lines += [cells.to_string(index=False), *table.notes]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return "".join(map(table_html, self.tables()))


def audit(
    y_true: Any,
    y_pred: Any,
    groups: Any = None,
    requirements: Any = (),
    *,
    positive: Any = None,
    previous: Any = None,
    ids: Any = None,
    regression: bool | None = None,
    confidence: float | None = 0.95,
) -> Audit:
    """Judge predictions on rows that the model never saw.

    Rows are matched by position. Series whose indexes differ in order are refused.

    Args:
        y_true: Each row's class or number. With None, only rates of predictions are measured.
        y_pred: The model's class or number for each row, not its probability.
        groups: Each row's group, or several columns whose combinations are the groups.
        requirements: Constraint plugins that need only predictions. For classes, the loss of
            `group-loss` and `loss-disparity` is the error rate.
        positive: The favourable class, for the table and for requirements that name none.
        previous: The previous model's class for each row, for `churn`.
        ids: Who each row is of. One row of each id is drawn and judged.
        regression: Whether the predictions are amounts. The default goes by the values.
        confidence: With which all that is called met holds in the population that the rows were
            drawn from. With None, `met` speaks only of these rows.
    """
    guarantee = parse(Guarantee, {"confidence": confidence})
    check_order(
        {"y_true": y_true, "y_pred": y_pred, "groups": groups, "previous": previous, "ids": ids}
    )
    said = as_column(y_pred, "y_pred")
    truth = None if y_true is None else as_column(y_true, "y_true", len(said))
    amounts = _are_amounts(truth, said) if regression is None else regression
    if amounts and (previous is not None or positive is not None):
        raise InputError("`positive` and `previous` are for classes, and these are amounts")
    task = _on_amounts(truth, said) if amounts else _on_classes(truth, said, previous, positive)
    part = replace(task.train, labelled=torch.zeros(len(said)) > 0) if truth is None else task.train
    numbers, names = (None, ()) if groups is None else group_numbers(groups)
    if numbers is not None and len(numbers) != len(said):
        raise InputError(f"there are {len(said):,} predictions but {len(numbers):,} groups")
    task = replace(task, train=replace(part, groups=numbers), groups=names)
    counted = torch.ones(len(said)) > 0 if ids is None else one_each(people_of(ids, len(said)))
    task = replace(task, train=task.train.take(counted))

    favourable = usual_positive(task.classes)
    if positive is not None:
        favourable = int(class_numbers(pd.Series([positive]), task.classes, "positive"))
    named = None if positive is None else task.classes[favourable or 0]
    wanted = [_auditable(each, named).requirement(task) for each in constraints_of(requirements)]
    chosen = {each.positive for each in wanted if each.positive is not None}
    if positive is None and len(chosen) == 1:
        favourable = task.classes.index(min(chosen))
    found = measured(nn.Identity(), task, task.train, wanted)
    results = constraint_results(None, found, task, guarantee, ROUNDING)
    notes = [*positive_notes(wanted), *_never_predicted(task), *repeats_note(int((~counted).sum()))]
    if favourable is None and task.classes:
        notes.append("Name the `positive` class to see its rates.")
    elif favourable is not None and chosen != {task.classes[favourable]}:
        notes.append(f"The table's rates are of the class {task.classes[favourable]!r}.")
    sizes = [] if numbers is None else numbers[counted].bincount(minlength=len(names)).tolist()
    rows = pd.Series(sizes, pd.Index(names, name="group"), dtype=int, name="rows")
    intervals = group_metrics(task, favourable)
    return Audit(results, intervals, rows, guarantee.confidence, notes + undefined_notes(intervals))


def _never_predicted(task: Task) -> list[str]:
    """A misspelt label is a class of its own, and this is how it shows."""
    if len(task.classes) <= 2:
        return []
    scores, labels = task.train.samples.take()
    names = [repr(task.classes[at]) for at in labels.unique() if not scores[:, at].any()]
    return [f"Never predicted, of the classes in y_true: {', '.join(names[:5])}."] * bool(names)


def _are_amounts(truth: "pd.Series[Any] | None", said: "pd.Series[Any]") -> bool:
    def amounts(cells: "pd.Series[Any]") -> bool:
        numeric = cells.dtype.kind in "iuf"
        return numeric and (bool((cells % 1 != 0).any()) or cells.nunique() > _MOST_CLASSES)

    if truth is not None and amounts(said) and not amounts(truth):
        raise InputError(
            "y_pred holds scores, and y_true classes: give the predicted classes or, if both are "
            "amounts, set regression"
        )
    return amounts(said if truth is None else truth)


def _on_amounts(truth: "pd.Series[Any] | None", said: "pd.Series[Any]") -> Task:
    outputs, targets = (
        torch.tensor(pd.to_numeric(each, errors="coerce").to_numpy(np.float64))
        for each in (said, said if truth is None else truth)
    )
    if not (finite := outputs.isfinite() & targets.isfinite()).all():
        raise InputError(f"row {int(finite.int().argmin())} doesn't hold finite numbers")
    samples = Samples(outputs[:, None], targets, torch.arange(len(said)))
    return Task(Part(samples), loss=squared_error)


def _on_classes(
    truth: "pd.Series[Any] | None", said: "pd.Series[Any]", previous: Any, positive: Any
) -> Task:
    """Each input is its own scores, with a 1 for the predicted class."""
    known = pd.factorize(said if truth is None else truth, sort=True)[1].tolist()
    if len(known) > _MOST_CLASSES:
        raise InputError(f"there are {len(known):,} classes, and the limit is {_MOST_CLASSES}")
    classes = tuple(str(int(each) if isinstance(each, float) else each) for each in known)
    if len(classes) == 1:  # a sample may lack one of two classes
        classes = both_classes(classes[0], [*said.unique()[:2], positive])
    elif len(classes) > 2 and (found := said.astype(str)).isin(classes).mean() > 0.5:
        classes += tuple(sorted(set(found) - set(classes)))[:_MOST_CLASSES]  # or a rare one of many
    predictions = class_numbers(said, classes, "y_pred")
    labels = predictions if truth is None else class_numbers(truth, classes, "y_true")
    if previous is not None:
        previous = class_numbers(as_column(previous, "previous", len(said)), classes, "previous")
    samples = Samples(_OneHot(predictions, len(classes)), labels, torch.arange(len(said)))
    return Task(Part(samples, previous=previous), classes=classes, loss=_wrong)


@dataclass(frozen=True)
class _OneHot:
    predictions: Tensor
    classes: int

    def __getitem__(self, rows: Tensor) -> Tensor:
        return torch.eye(self.classes)[self.predictions[rows]]


def _wrong(scores: Tensor, labels: Tensor) -> Tensor:
    return (scores.argmax(1) != labels).float()


def _auditable(constraint: Any, positive: str | None) -> Constraint:
    if not getattr(constraint, "from_predictions", False) or getattr(constraint, "previous", None):
        name = describe("constraint", constraint)["name"]
        raise InputError(f"{name} runs a model, and an audit has only predictions")
    if positive is not None and getattr(constraint, "positive", "") is None:
        constraint = constraint.model_copy(update={"positive": positive})
    return cast(Constraint, constraint)
