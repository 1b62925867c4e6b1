"""What `train` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pandas as pd
from torch import nn

from selfhealing.api.measurement import Measurement, TrainingHistory
from selfhealing.api.requirements import Part, Requirement, Task
from selfhealing.harness.core.stats import Interval, Share
from selfhealing.harness.requirements.adversary import judged
from selfhealing.harness.requirements.baselines import Cost, answers, cost_of
from selfhealing.harness.requirements.verdicts.decisions import Guarantee
from selfhealing.harness.requirements.verdicts.evidence import constraint_results
from selfhealing.harness.requirements.verdicts.intervals import shown
from selfhealing.harness.requirements.verdicts.means import mean_interval
from selfhealing.harness.requirements.verdicts.results import (
    RequirementResult,
    Verdicts,
    looks_infeasible,
    result_table,
)
from selfhealing.harness.runs.pages.page import table_html
from selfhealing.harness.runs.pages.parts import Table

ROUNDING = 1e-6
"""A value this far over its level still meets it, unless a trainer says otherwise."""


@dataclass(frozen=True, eq=False, repr=False)
class Trained(Verdicts):
    """A model, and how it stands against its requirements."""

    model: nn.Module
    requirements: list[RequirementResult]
    """One for each constraint, in the order given."""
    loss: dict[str, Interval]
    """Under `train` and, if there was any such data, `held_out`."""
    accuracy: dict[str, Share]
    """Likewise. It is empty for numbers, and under a loss of the user's."""
    confidence: float | None = None
    """Of `met`. None if that speaks only of the training data."""
    notes: Sequence[str] = ()
    """Sentences that end the verdict, such as the positive class and the cost in accuracy."""
    epoch: int | None = None
    """The epoch whose weights the model has."""
    baselines: dict[str, Interval] = field(default_factory=dict)
    """The accuracy, or the squared error, of a `constant` and of the `plain` model, if one was
    trained without the requirements. They are on the held-out rows, if there are any."""
    nearly_constant: bool = False
    """Whether it gives nearly every row one answer, which meets most requirements."""
    history: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A row for each epoch and constraint: `loss`, `slack` (value − level) and `multiplier`."""
    samples: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A row for each training sample and per-sample constraint, largest `multiplier` first."""

    def summary(self) -> dict[str, Any]:
        """Everything but the model and the tables, as JSON values."""
        return {
            "requirements": [asdict(each) for each in self.requirements],
            "loss": {part: asdict(each) for part, each in self.loss.items()},
            "accuracy": {part: asdict(each) for part, each in self.accuracy.items()},
            **{key: getattr(self, key) for key in ("met", "verdict", "confidence", "notes")},
            "epoch": self.epoch,
            "baselines": {name: asdict(each) for name, each in self.baselines.items()},
            "nearly_constant": self.nearly_constant,
        }

    @classmethod
    def of(cls, model: nn.Module, summary: dict[str, Any]) -> "Trained":
        """From its `summary`."""
        figure = Share if summary["accuracy"] else Interval
        return cls(
            model,
            [RequirementResult.of(each) for each in summary["requirements"]],
            {part: Interval(**each) for part, each in summary["loss"].items()},
            {part: Share(**each) for part, each in summary["accuracy"].items()},
            summary["confidence"],
            summary["notes"],
            summary["epoch"],
            {name: figure(**each) for name, each in summary.get("baselines", {}).items()},
            summary.get("nearly_constant", False),
        )

    def _figures(self) -> list[str]:
        what, figures = ("accuracy", self.accuracy) if self.accuracy else ("loss", self.loss)
        return [
            f"{part} {what}: {each if self.accuracy else shown(each)} on {each.n:,} samples"
            for part, each in figures.items()
        ]

    def __repr__(self) -> str:
        return "\n".join([*self._figures(), *self._lines()])

    def _repr_html_(self) -> str:
        cells = result_table(self.requirements)
        notes = [self.verdict, *self._figures()]
        return table_html(Table(list(cells.columns), cells.to_numpy().tolist(), notes))


def counted_outcome(positive: str, column: str | None) -> str:
    return repr(positive) if column is None else f"{positive!r} in the column {column!r}"


def positive_notes(requirements: Sequence[Requirement], task: Task) -> list[str]:
    """A sentence that names the positive class, or one for each if they differ."""
    named = {
        each.names[0]: counted_outcome(each.positive, task.outcome)
        for each in requirements
        if each.positive is not None
    }
    if len(classes := set(named.values())) == 1:
        return [f"The positive class is {classes.pop()}."]
    return [f"The positive class of the {name} is {each}." for name, each in named.items()]


def assessed(
    model: nn.Module,
    task: Task,
    requirements: Sequence[Requirement],
    checked: Part,
    guarantee: Guarantee,
    tolerance: float = ROUNDING,
    plain: nn.Module | None = None,
) -> Trained:
    """Measure any trained model, with `checked` as its training data, beside the `plain` one."""
    parts = {"train": checked, "held_out": task.held_out}
    found = {k: judged(model, task, v, requirements) for k, v in parts.items() if v is not None}
    train, held_out = found["train"], found.get("held_out")
    cost = cost_of(model, plain, task) if requirements else Cost()
    churn = _churn(model, task, held_out or train)
    return Trained(
        model,
        constraint_results(train, held_out, task, guarantee, tolerance),
        {part: mean_interval(each.losses) for part, each in found.items() if len(each.losses)},
        {k: Share.of(v.right) for k, v in found.items() if v.right is not None and len(v.right)},
        guarantee.confidence,
        [*positive_notes(requirements, task), *task.notes, *cost.notes, *churn],
        baselines=cost.baselines,
        nearly_constant=cost.nearly_constant,
    )


def _churn(model: nn.Module, task: Task, found: Measurement) -> list[str]:
    if (previous := found.part.previous) is None:
        return []
    said = answers(model, task, found.part)
    return [f"{Share.of(said != previous)} of the decisions differ from the previous model's."]


def with_history(plain: Trained, task: Task, history: TrainingHistory) -> Trained:
    """`plain`, with what the multipliers add."""
    results, epochs, samples = [], [], []
    for at, (each, final) in enumerate(zip(plain.requirements, history.final, strict=True)):
        slacks, path = ([row[at] for row in rows] for rows in (history.slacks, history.multipliers))
        relaxation, status = history.relaxations[at], each.status
        over = status != "met" and each.train is not None and each.train.value > each.level
        if over and relaxation > 0:
            status = "relaxed"
        elif over and (status == "not met" or each.reason) and looks_infeasible(slacks, path):
            status = "looks infeasible"
        results.append(replace(each, multiplier=path[-1], status=status, relaxation=relaxation))
        numbers = {"epoch": range(1, len(path) + 1), "loss": history.losses}
        epochs.append({**numbers, "requirement": each.name, "slack": slacks, "multiplier": path})
        if final.ndim:
            ids = task.train.samples.ids.numpy()
            samples.append({"requirement": each.name, "id": ids, "multiplier": final.numpy()})
    return replace(
        plain,
        requirements=results,
        notes=[*plain.notes, *_kept_epoch(history)],
        epoch=history.kept,
        history=_joined(epochs),
        samples=_joined(samples, by="multiplier"),
    )


def _kept_epoch(history: TrainingHistory) -> Iterator[str]:
    """Says what the choice cost, if no epoch was within the levels or only an early one was."""
    count, kept = len(history.losses), history.kept
    if not history.selected or (history.violation <= 0 and 2 * kept > count):
        return
    which = "came nearest" if history.violation > 0 else "was the best that did"
    start = "No epoch" if history.violation > 0 else "Not every epoch"
    said = f"{start} stayed within the levels in training. "
    said += f"Epoch {kept} of {count} {which}, and was kept"
    best = min(range(count), key=history.losses.__getitem__) + 1

    def figures(epoch: int) -> str:
        accuracy = (
            f" and accuracy {history.accuracies[epoch - 1]:.1%}" if history.accuracies else ""
        )
        return f"loss {history.losses[epoch - 1]:.3g}{accuracy}"

    if best != kept:
        yield f"{said}: it has {figures(kept)}, where epoch {best} had {figures(best)}."
    elif history.violation > 0:
        yield f"{said}: it also has the least loss."


def _joined(tables: list[dict[str, Any]], by: str = "") -> pd.DataFrame:
    if not tables:
        return pd.DataFrame()
    table = pd.concat(map(pd.DataFrame, tables), ignore_index=True)
    return table.sort_values(by, ascending=False, kind="stable", ignore_index=True) if by else table
