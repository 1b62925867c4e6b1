"""The true values of the objective and the requirements on a whole part of the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.state import in_eval_mode, seeded
from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.requirements import Batch, Constraint, Contrast, Part, Requirement, Task
from selfhealing.api.tensors import values_per_sample

_SECTIONS = 10
"""A statistic of whole batches is also measured on this many parts, whose spread is its error."""
_VALUES_PER_PASS = 2**18
"""Input values in one forward pass: few enough for attacks and copies of them to fit in memory."""
_SPARSE_ROWS = 4096


def by_constraint(values: Tensor, requirement: Requirement, samples: int) -> Tensor:
    """Values in any of their allowed shapes, as (samples, constraints)."""
    values = values[:, None] if values.ndim == 1 else values
    values = values[:, list(requirement.columns)] if requirement.columns else values
    return values.expand(samples, len(requirement.names))


@dataclass(frozen=True)
class Reading:
    """One requirement on one part."""

    requirement: Requirement
    samples: Tensor
    """(samples, constraints). For a statistic of whole batches, its value on each tenth.

    A contrast's constraints may share columns, so that memory doesn't grow with their number.
    """
    contrast: Contrast | None = None
    whole: Tensor | None = None
    """That statistic on the whole part."""
    doubt: str = ""
    """Why the true values may be higher than these, if they may."""

    @cached_property
    def values(self) -> Tensor:
        """What each level binds: a mean, or the worst sample."""
        if self.whole is not None:
            return self.whole
        if self.requirement.per_sample:
            return self.samples.amax(0)
        if self.requirement.conditional:  # a rate among no samples doesn't meet its level
            return self.samples.nanmean(0).nan_to_num(
                self.requirement.level + self.requirement.unit
            )
        if self.contrast is None:
            return self.means
        return (self.by_cell(self.samples) * self.contrast.coefficients).sum(0) / len(self.samples)

    @cached_property
    def means(self) -> Tensor:
        """Each constraint's mean over all samples, whatever their group."""
        return by_constraint(self.samples.mean(0, keepdim=True), self.requirement, 1)[0]

    def by_cell(self, values: Tensor) -> Tensor:
        """For a contrast: the (cells, constraints) sums of `values`, shaped like `samples`."""
        assert self.contrast is not None
        return by_constraint(self.contrast.sums(values), self.requirement, len(self.contrast.sizes))


@dataclass(frozen=True)
class Measurement:
    losses: Tensor
    """Of the labelled samples."""
    right: Tensor | None
    """Which of them are classified right. None under a loss of the user's."""
    readings: list[Reading]
    part: Part


def chunks_of(part: Part) -> Sequence[Tensor]:
    """The rows of each forward pass over `part`."""
    one = part.samples.take(slice(1))[0]
    is_sparse = isinstance(one, Tensor) and one.is_sparse
    size = _SPARSE_ROWS if is_sparse else max(32, _VALUES_PER_PASS // values_per_sample(one))
    return torch.arange(len(part)).tensor_split(-(-len(part) // size))


def measured(
    model: nn.Module, task: Task, part: Part, requirements: Sequence[Requirement], seed: int = 0
) -> Measurement:
    """In eval mode and from a fixed seed, so that the same weights give the same values."""
    losses, right = [], []
    found: list[list[Tensor]] = [[] for _ in requirements]
    with torch.no_grad(), in_eval_mode(model), seeded(seed):
        for rows in chunks_of(part):
            batch = Batch(model, task, part, rows)
            losses.append(batch.losses.cpu())
            if task.loss is None and batch.labels.ndim == 1:
                right.append((batch.scores.argmax(1) == batch.labels).cpu())
            for requirement, seen in zip(requirements, found, strict=True):
                seen.append(_true(requirement, batch))
        readings = [
            _reading(each, seen, model, task, part)
            for each, seen in zip(requirements, found, strict=True)
        ]
    known = slice(None) if part.labelled is None else part.labelled
    correct = torch.cat(right)[known] if right else None
    measurement = Measurement(torch.cat(losses).double()[known], correct, readings, part)
    for each in readings if measurement.losses.isfinite().all() else ():
        if not each.values.isfinite().all():
            raise InputError(f"{each.requirement.names[0]} gave NaN or infinity")
    return measurement


def _true(requirement: Requirement, batch: Batch) -> Tensor:
    return (requirement.judged or requirement.values)(batch).detach().cpu().double()


def _reading(
    requirement: Requirement, chunks: list[Tensor], model: nn.Module, task: Task, part: Part
) -> Reading:
    if chunks[0].ndim and requirement.contrast:
        samples = torch.cat(chunks).reshape(len(part), -1)
        return Reading(requirement, samples, requirement.contrast(part))
    if chunks[0].ndim:
        return Reading(requirement, by_constraint(torch.cat(chunks), requirement, len(part)))
    rows = torch.randperm(len(part))
    sections = [rows, *rows.tensor_split(max(1, min(_SECTIONS, len(part) // 2)))]
    values = torch.stack([_true(requirement, Batch(model, task, part, each)) for each in sections])
    return Reading(requirement, values[1:, None], whole=values[:1])


@dataclass
class TrainingHistory:
    """What training under requirements measured after each epoch, and where it ended."""

    checked: Part
    """The training samples that it measured."""
    losses: list[float] = field(default_factory=list)
    accuracies: list[float] = field(default_factory=list)
    slacks: list[list[float]] = field(default_factory=list)
    """Each constraint's value − level."""
    multipliers: list[list[float]] = field(default_factory=list)
    selected: bool = False
    """Whether the best epoch was kept, or else the last."""
    kept: int = 0
    """The epoch whose weights the model has, counted from 1."""
    violation: float = 0.0
    """That epoch's largest, as a share of the level."""
    final: list[Tensor] = field(default_factory=list)
    """Each constraint's last multiplier, or its multiplier for each sample."""
    relaxations: list[float] = field(default_factory=list)
    """How far each level was raised."""


Margins = Callable[[Reading], Tensor] | None
"""How far inside its level to aim each constraint, or −∞ for one that isn't to be trained for."""


@dataclass(frozen=True)
class ConstrainedTask:
    """A task, and what a model that is trained on it must meet."""

    task: Task
    requirements: Sequence[Requirement] = ()
    margins: Margins = None


@runtime_checkable
class ConstrainedTrainer(Protocol):
    """A trainer that takes requirements, and sees the data's groups."""

    @property
    def requirements(self) -> tuple[Constraint, ...]: ...

    @property
    def tolerance(self) -> float:
        """A value this far over its level still meets it."""

    def train(self, model: nn.Module, data: ConstrainedTask | Splits) -> TrainingHistory:
        """As any `Trainer`'s. On plain `Splits`, it meets its own `requirements`."""
