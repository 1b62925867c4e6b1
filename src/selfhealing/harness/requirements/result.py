"""What `train` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pandas as pd
from torch import Tensor, nn

from selfhealing.api.errors import unknown
from selfhealing.api.measurement import Measurement, TrainingHistory
from selfhealing.api.requirements import Part, Requirement, Task
from selfhealing.harness.report.page import table_html
from selfhealing.harness.report.parts import Table
from selfhealing.harness.requirements.adversary import judged
from selfhealing.harness.stats import Interval, Share
from selfhealing.harness.verdicts.intervals import mean_interval, reading_interval
from selfhealing.harness.verdicts.results import (
    COLUMNS,
    RequirementResult,
    Status,
    as_text,
    looks_infeasible,
    verdict,
)


@dataclass(frozen=True, eq=False, repr=False)
class Trained:
    """A model, and how it stands against its requirements."""

    model: nn.Module
    requirements: list[RequirementResult]
    """One for each constraint, in the order given."""
    loss: dict[str, Interval]
    """Under `train` and, if there was any such data, `held_out`."""
    accuracy: dict[str, Share]
    """Likewise. It is empty under a loss of the user's."""
    epoch: int | None = None
    """The epoch whose weights the model has."""
    history: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A row for each epoch and constraint: `loss`, `slack` (value − level) and `multiplier`."""
    samples: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A row for each training sample and per-sample constraint, largest `multiplier` first."""

    @property
    def met(self) -> bool:
        """Whether every requirement holds on the training data, at its stated level."""
        return all(each.status == "met" for each in self.requirements)

    @property
    def verdict(self) -> str:
        return verdict(self.requirements)

    def __getitem__(self, name: str) -> RequirementResult:
        named = {each.name: each for each in self.requirements}
        if name not in named:
            raise unknown("requirement", name, named)
        return named[name]

    def summary(self) -> dict[str, Any]:
        """Everything but the model and the tables, as JSON values."""
        return {
            "requirements": [asdict(each) for each in self.requirements],
            "loss": {part: asdict(each) for part, each in self.loss.items()},
            "accuracy": {part: asdict(each) for part, each in self.accuracy.items()},
            "met": self.met,
            "verdict": self.verdict,
            "epoch": self.epoch,
        }

    def _figures(self) -> list[str]:
        what, figures = ("accuracy", self.accuracy) if self.accuracy else ("loss", self.loss)
        return [f"{part} {what}: {each} on {each.n:,} samples" for part, each in figures.items()]

    def __repr__(self) -> str:
        return "\n".join([*self._figures(), *as_text(self.requirements)])

    def _repr_html_(self) -> str:
        rows = [each.cells() for each in self.requirements]
        return table_html(Table(COLUMNS, rows, [self.verdict, *self._figures()]))


def assessed(
    model: nn.Module,
    task: Task,
    requirements: Sequence[Requirement],
    checked: Part,
    tolerance: float = 1e-6,
) -> Trained:
    """How any trained model stands, with `checked` as its training data."""
    parts = {"train": checked, "held_out": task.held_out}
    found = {k: judged(model, task, v, requirements) for k, v in parts.items() if v is not None}
    return Trained(
        model,
        list(_results(found["train"], found.get("held_out"), tolerance)),
        {part: mean_interval(each.losses) for part, each in found.items() if len(each.losses)},
        {k: Share.of(v.right) for k, v in found.items() if v.right is not None and len(v.right)},
    )


def _results(
    train: Measurement, other: Measurement | None, slop: float
) -> Iterator[RequirementResult]:
    taken: list[str] = []
    for at, reading in enumerate(train.readings):
        requirement = reading.requirement
        for index, name in enumerate(requirement.names):
            taken.append(name)
            values: list[Interval | None] = [None, None]
            over: list[Share | None] = [None, None]
            for side, part in enumerate((train, other) if other else (train,)):
                values[side] = reading_interval(part.readings[at], index, part.size)
                if requirement.per_sample:
                    column = part.readings[at].samples[:, index]
                    over[side] = Share.of(column - requirement.level > slop)
            value = values[0] or Interval(0.0, 0.0, 0.0, 0)
            met = float(reading.values[index]) - requirement.level <= slop
            name += f" ({taken.count(name)})" if taken.count(name) > 1 else ""
            status: Status = "not met" if not met else "undecided" if reading.doubt else "met"
            yield RequirementResult(
                name,
                requirement.level,
                value,
                values[1],
                None,
                status,
                0.0,
                over[0],
                over[1],
                reading.doubt,
            )


def with_history(plain: Trained, task: Task, progress: TrainingHistory) -> Trained:
    """`plain`, with what the multipliers add."""
    results, history, samples = [], [], []
    for at, (each, column) in enumerate(zip(plain.requirements, progress.final, strict=True)):
        slacks, path = (
            [row[at] for row in rows] for rows in (progress.slacks, progress.multipliers)
        )
        relaxation, status = progress.relaxations[at], each.status
        if status == "not met" and relaxation > 0:
            status = "relaxed"
        elif status == "not met" and looks_infeasible(slacks, path):
            status = "looks infeasible"
        results.append(replace(each, multiplier=path[-1], status=status, relaxation=relaxation))
        epochs = {"epoch": range(1, len(path) + 1), "loss": progress.losses}
        history.append({**epochs, "requirement": each.name, "slack": slacks, "multiplier": path})
        if column.ndim:
            samples.append(_by_sample(each.name, task.train, column))
    return replace(
        plain,
        requirements=results,
        epoch=progress.kept,
        history=_joined(history),
        samples=_joined(samples, by="multiplier"),
    )


def _by_sample(name: str, part: Part, multipliers: Tensor) -> dict[str, Any]:
    return {"requirement": name, "id": part.samples.ids.numpy(), "multiplier": multipliers.numpy()}


def _joined(tables: list[dict[str, Any]], by: str = "") -> pd.DataFrame:
    if not tables:
        return pd.DataFrame()
    table = pd.concat(map(pd.DataFrame, tables), ignore_index=True)
    return table.sort_values(by, ascending=False, kind="stable", ignore_index=True) if by else table
