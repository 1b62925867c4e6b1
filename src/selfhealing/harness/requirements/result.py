"""What `train` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pandas as pd
from torch import Tensor, nn

from selfhealing.api.errors import unknown
from selfhealing.api.requirements import Part, Requirement, Task
from selfhealing.harness.report.page import table_html
from selfhealing.harness.report.parts import Table
from selfhealing.harness.requirements.descent import Descent
from selfhealing.harness.requirements.measure import Estimate, Measurement, measured
from selfhealing.harness.requirements.standing import (
    COLUMNS,
    Standing,
    Status,
    as_text,
    looks_infeasible,
    verdict,
)
from selfhealing.harness.stats import Share


@dataclass(frozen=True, eq=False, repr=False)
class Trained:
    """A model, and how it stands against its requirements."""

    model: nn.Module
    requirements: list[Standing]
    """One for each constraint, in the order given."""
    loss: dict[str, Estimate]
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

    def __getitem__(self, name: str) -> Standing:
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
    found = {k: measured(model, task, v, requirements) for k, v in parts.items() if v is not None}
    return Trained(
        model,
        list(_standings(found["train"], found.get("held_out"), tolerance)),
        {part: Estimate.of_mean(each.losses) for part, each in found.items() if len(each.losses)},
        {k: Share.of(v.right) for k, v in found.items() if v.right is not None and len(v.right)},
    )


def _standings(train: Measurement, other: Measurement | None, slop: float) -> Iterator[Standing]:
    taken: list[str] = []
    for at, reading in enumerate(train.readings):
        requirement = reading.requirement
        for index, name in enumerate(requirement.names):
            taken.append(name)
            values: list[Estimate | None] = [None, None]
            over: list[Share | None] = [None, None]
            for side, part in enumerate((train, other) if other else (train,)):
                values[side] = part.readings[at].estimate(index, part.size)
                if requirement.per_sample:
                    column = part.readings[at].samples[:, index]
                    over[side] = Share.of(column - requirement.level > slop)
            value = values[0] or Estimate(0.0, 0.0, 0.0, 0)
            met = float(reading.values[index]) - requirement.level <= slop
            name += f" ({taken.count(name)})" if taken.count(name) > 1 else ""
            status: Status = "met" if met else "not met"
            yield Standing(name, requirement.level, value, values[1], None, status, 0.0, *over)


def outcome(descent: Descent) -> Trained:
    """`assessed`, with what the multipliers add."""
    settings, progress, task = descent.settings, descent.progress, descent.task
    plain = assessed(descent.model, task, descent.requirements, descent.checked, settings.tolerance)
    standings, history, samples = [], [], []
    columns = [(d, each) for d in descent.duals for each in d.multipliers.movedim(-1, 0)]
    for at, (each, (dual, column)) in enumerate(zip(plain.requirements, columns, strict=True)):
        slacks, path = (
            [row[at] for row in rows] for rows in (progress.slacks, progress.multipliers)
        )
        relaxation, status = float(settings.relaxation(column).mean()), each.status
        if status != "met" and relaxation > 0:
            status = "relaxed"
        elif status != "met" and looks_infeasible(slacks, path):
            status = "looks infeasible"
        standings.append(replace(each, multiplier=path[-1], status=status, relaxation=relaxation))
        epochs = {"epoch": range(1, len(path) + 1), "loss": progress.losses}
        history.append({**epochs, "requirement": each.name, "slack": slacks, "multiplier": path})
        if dual.requirement.per_sample:
            samples.append(_by_sample(each.name, task.train, column))
    return replace(
        plain,
        requirements=standings,
        epoch=progress.chosen,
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
