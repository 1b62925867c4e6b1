"""`audit`: judging any model's predictions against requirements, with no training."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from selfhealing._internal.registry.constraints import constraints_of
from selfhealing._internal.registry.lookup import describe
from selfhealing._internal.tables.encoding import both_classes, usual_positive
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.measurement import chunks_of, measured
from selfhealing.api.options import parse
from selfhealing.api.requirements import (
    Constraint,
    Part,
    PositiveClassConstraint,
    Task,
    needs_inputs,
    squared_error,
)
from selfhealing.harness.requirements.audit_result import Audit
from selfhealing.harness.requirements.baselines import constancy_notes
from selfhealing.harness.requirements.group_metrics import (
    group_metrics,
    slices,
    undefined_notes,
)
from selfhealing.harness.requirements.held_out import (
    one_each,
    people_of,
    repeats_note,
)
from selfhealing.harness.requirements.independence import with_audited_copies
from selfhealing.harness.requirements.labels_and_groups import (
    as_column,
    as_frame,
    check_order,
    class_numbers,
    column_name,
    group_numbers,
    row_weights,
)
from selfhealing.harness.requirements.result import ROUNDING, positive_notes
from selfhealing.harness.requirements.score_metrics import Scored
from selfhealing.harness.requirements.tasks import with_strata
from selfhealing.harness.requirements.verdicts.decisions import Guarantee
from selfhealing.harness.requirements.verdicts.evidence import constraint_results

_MOST_CLASSES = 100
"""Whole numbers with more values than this are amounts, and other labels are refused."""


def audit(
    y_true: Any,
    y_pred: Any,
    groups: Any = None,
    requirements: Any = (),
    *,
    scores: Any = None,
    sample_weight: Any = None,
    within: Any = None,
    positive: Any = None,
    previous: Any = None,
    ids: Any = None,
    features: Any = None,
    independent: bool = False,
    regression: bool | None = None,
    confidence: float | None = 0.95,
) -> Audit:
    """Judge predictions on rows that the model never saw.

    Classes and groups alone can't show that no row repeats another, which every bound assumes. So
    nothing is met without one of `ids`, `features`, `scores` that tell rows apart, predicted
    amounts, or `independent=True`.

    Rows are matched by position. Series whose indexes differ in order are refused.

    The result's `.by_group`, `.overall`, `.difference()` and `.ratio()` are those of fairlearn's
    `MetricFrame`, and `.intervals` adds the 95% intervals. A rate among no rows, such as the
    precision of a group with no positives, is NaN, and so is its difference. For predicted amounts,
    the table has the mean prediction and the errors.

    The calibration error is over ten bins, and noise alone makes it positive. With `within`, a
    group with no rows in a stratum is undecided there.

    Args:
        y_true: Each row's class or number. With None, only rates of predictions are measured.
        y_pred: The model's class or number for each row, not its probability.
        groups: Each row's group, or several columns whose combinations are the groups.
        requirements: Constraint plugins that need only predictions. For classes, the loss of
            `group-loss` and `loss-disparity` is the error rate.
        scores: Each row's score for the positive class, or `predict_proba`'s columns. It adds the
            AUC, calibration, and each rate against the threshold.
        sample_weight: How much of the population each row stands for, as in a survey. It is no
            count of rows: unequal weights widen the intervals, and their scale has no effect.
        within: A column or several, inside each of whose values the groups are compared.
        positive: The favourable class, for the table and for requirements that name none.
        previous: The previous model's class for each row, for `churn`.
        ids: Who each row is of. One row of each id is drawn and judged.
        features: The rows' other columns, which show whether any are copies.
        independent: Your word that no row repeats another.
        regression: Whether the predictions are amounts. The default goes by the values.
        confidence: With which all that is called met holds in the population that the rows were
            drawn from. With None, `met` speaks only of these rows.
    """
    guarantee = parse(Guarantee, {"confidence": confidence})
    columns = {"y_true": y_true, "y_pred": y_pred, "groups": groups, "previous": previous}
    columns |= {"scores": scores, "sample_weight": sample_weight, "within": within, "ids": ids}
    check_order(columns | {"features": features})
    said = as_column(y_pred, "y_pred")
    truth = None if y_true is None else as_column(y_true, "y_true", len(said))
    amounts = _are_amounts(truth, said) if regression is None else regression
    if amounts and any(each is not None for each in (previous, positive, scores)):
        raise InputError(
            "`positive`, `previous` and `scores` are for classes, and these are amounts"
        )
    task = _on_amounts(truth, said) if amounts else _on_classes(truth, said, previous, positive)
    task = replace(task, outcome=column_name(y_true))
    part = replace(task.train, labelled=torch.zeros(len(said)) > 0) if truth is None else task.train
    numbers, names = (None, ()) if groups is None else group_numbers(groups)
    if numbers is not None and len(numbers) != len(said):
        raise InputError(f"there are {len(said):,} predictions but {len(numbers):,} groups")
    task = replace(task, train=replace(part, groups=numbers), groups=names)
    constraints = constraints_of(requirements)
    task = with_strata(task, constraints, within, None)
    people = None if ids is None else people_of(ids, len(said))
    if people is None and constraints and guarantee.confidence and not independent:
        others = {"scores": scores, "sample_weight": sample_weight, "features": features}
        task, people = with_audited_copies(task, said, others)
    task = _counted(task, sample_weight, people)

    favourable = usual_positive(task.classes)
    if positive is not None:
        favourable = int(class_numbers(pd.Series([positive]), task.classes, "positive"))
    named = None if positive is None else task.classes[favourable or 0]
    wanted = [_auditable(each, named).requirement(task) for each in constraints]
    chosen = {each.positive for each in wanted if each.positive is not None}
    if positive is None and len(chosen) == 1:
        favourable = task.classes.index(min(chosen))
    found = measured(nn.Identity(), task, task.train, wanted)
    results = constraint_results(None, found, task, guarantee, ROUNDING, task.train.weights)
    notes = [*positive_notes(wanted, task), *_never_predicted(task), *task.notes]
    notes += _constancy(task) if wanted else []
    if favourable is None and task.classes:
        notes.append("Name the `positive` class to see its rates.")
    elif favourable is not None and chosen != {task.classes[favourable]}:
        notes.append(f"The table's rates are of the class {task.classes[favourable]!r}.")
    scored = None if scores is None else _scored(scores, task, favourable)
    intervals = group_metrics(task, favourable, scored)
    notes += undefined_notes(intervals)
    if scored and truth is not None and not scored.calibrates:
        notes.append("The scores aren't between 0 and 1, so their calibration isn't measured.")
    own = task.train.groups
    sizes = [] if own is None else own.bincount(minlength=len(names)).tolist()
    rows = pd.Series(sizes, pd.Index(names, name="group"), dtype=int, name="rows")
    curves = _curves(scored, task) if scored else {}
    counted = None if favourable is None else task.classes[favourable]
    return Audit(
        results,
        intervals,
        rows,
        guarantee.confidence,
        notes,
        **curves,
        positive=counted,
        outcome=task.outcome,
    )


def _counted(task: Task, sample_weight: Any, people: Tensor | None) -> Task:
    """`task` with the rows that count, and with their weights unless those are all the same."""
    part = replace(task.train, weights=row_weights(sample_weight, None, task.train.labels, ()))
    if part.weights is not None:
        part = replace(part, weights=part.weights / part.weights.max()).take(part.weights > 0)
    if people is not None:
        counted = one_each(people[part.samples.ids])
        part = part.take(counted)
        task = replace(task, notes=(*task.notes, *repeats_note(int((~counted).sum()))))
    equal = part.weights is None or len(part.weights.unique()) == 1
    return replace(task, train=replace(part, weights=None) if equal else part)


def _scored(scores: Any, task: Task, positive: int | None) -> Scored:
    part, frame = task.train, as_frame(scores, "scores")
    if positive is None:
        raise InputError("`scores` need `positive`: the class that they are the scores of")
    if frame.shape[1] == len(task.classes):  # in the sorted order that scikit-learn uses
        numbers = pd.to_numeric(names := pd.Series(task.classes), errors="coerce")
        ranks = (names if numbers.isna().any() else numbers).rank()
        frame = frame.iloc[:, [int(ranks[positive]) - 1]]
    cells = pd.to_numeric(as_column(frame, "scores", len(part.samples.labels)), errors="coerce")
    values = torch.tensor(cells.to_numpy(np.float64))
    if not (finite := values.isfinite()).all():
        raise InputError(f"the score in row {int(finite.int().argmin())} is no finite number")
    truth = part.labels == positive if part.labelled is None else None
    return Scored(values[part.samples.ids], truth, part.weights)


def _curves(scored: Scored, task: Task) -> dict[str, pd.DataFrame]:
    sliced = [(keys, rows) for keys, rows in slices(task) if len(rows)]
    rates = [pd.DataFrame({**keys, **scored.rates(rows)}) for keys, rows in sliced]
    bins = [
        {**keys, **each}
        for keys, rows in (sliced if scored.calibrates else ())
        for each in scored.calibration(rows)
    ]
    return {"thresholds": pd.concat(rates, ignore_index=True), "calibration": pd.DataFrame(bins)}


def _never_predicted(task: Task) -> list[str]:
    """A misspelt label is a class of its own, and this is how it shows."""
    if len(task.classes) <= 2:
        return []
    scores, labels = task.train.samples.take()
    names = [repr(task.classes[at]) for at in labels.unique() if not scores[:, at].any()]
    return [f"Never predicted, of the classes in y_true: {', '.join(names[:5])}."] * bool(names)


def _constancy(task: Task) -> list[str]:
    part = task.train
    if not task.classes or part.labelled is not None:
        return []
    decisions = torch.cat([part.samples.take(rows)[0].argmax(1) for rows in chunks_of(part)])
    return constancy_notes(decisions, part.labels, task.classes)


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


def _auditable(constraint: Constraint, positive: str | None) -> Constraint:
    """Refuse a constraint that needs a model, and give the others the audit's positive class."""
    if needs_inputs(constraint):
        name = describe("constraint", constraint)["name"]
        raise InputError(f"{name} runs a model, and an audit has only predictions")
    if positive is not None and isinstance(constraint, PositiveClassConstraint):
        return constraint.with_default_positive(positive)
    return constraint
