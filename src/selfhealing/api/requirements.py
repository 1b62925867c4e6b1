"""Learning under requirements: what a constraint sees, and what it gives the trainer."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from selfhealing._internal.tables.encoding import Encoding
from selfhealing._internal.torch.state import in_eval_mode
from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.scores import class_scores, placement, task_loss
from selfhealing.api.table import GroupedTable
from selfhealing.api.tensors import called
from selfhealing.api.threat import Bounds

Loss = Callable[[Tensor, Tensor], Tensor]
"""From a model's outputs and the targets to a loss for each sample."""


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.numel() != targets.numel():
        raise InputError(
            f"the targets are numbers, so the model needs {targets[0].numel()} output for each "
            f"sample, not {outputs[0].numel()}: for classes, give whole numbers"
        )
    return (outputs.reshape(targets.shape) - targets).square()


@dataclass(frozen=True, eq=False)
class Part:
    """The training samples or the held-out ones."""

    samples: Samples
    groups: Tensor | None = None
    """Each sample's group, as a position in `Task.groups`."""
    labelled: Tensor | None = None
    """Which samples count in the objective, if not all do."""
    weights: Tensor | None = None
    """Each sample's weight in the objective. Requirements count every sample once."""
    previous: Tensor | None = None
    """The class that the previous model gave each sample."""
    strata: Tensor | None = None
    """Each sample's position in `Task.strata`."""

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def labels(self) -> Tensor:
        return self.samples.labels[self.samples.ids]

    def take(self, rows: Tensor) -> "Part":
        samples = Samples(self.samples.source, self.samples.labels, self.samples.ids[rows])
        columns = (self.groups, self.labelled, self.weights, self.previous, self.strata)
        return Part(samples, *(None if each is None else each[rows] for each in columns))


@dataclass(frozen=True)
class Task:
    """Data, with the names that requirements refer to."""

    train: Part
    held_out: Part | None = None
    classes: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    bounds: Bounds = None
    loss: Loss | None = None
    """None for cross-entropy on class scores."""
    encoding: Encoding | None = None
    """How a table's raw columns became the inputs."""
    strata: tuple[str, ...] = ()
    """The values of a column, inside each of which groups are compared."""
    within: str | None = None
    """That column, if requirements named it. Otherwise all comparisons are inside the strata."""
    notes: tuple[str, ...] = ()
    """Sentences for the verdict, on how the rows were counted."""
    doubt: str = ""
    """Why the held-out rows can't show that anything is met, if they can't."""
    outcome: str | None = None
    """The name of the labels' column, by which reports say what is counted."""

    @classmethod
    def of(cls, data: Splits | GroupedTable) -> "Task":
        if isinstance(data, Splits):
            return cls(Part(data.train), Part(data.test), data.classes, bounds=data.bounds)
        train, test = (
            Part(numbered(each.features, each.labels, each.ids), each.groups)
            for each in (data.train, data.test)
        )
        names = data.classes, data.groups, data.columns
        return cls(train, test, *names, encoding=data.encoding, outcome=data.label)

    def splits(self) -> Splits:
        """The same task without its groups."""
        test = self.held_out or self.train
        return Splits(self.train.samples, test.samples, self.classes, self.bounds)

    @property
    def target_variance(self) -> float:
        """The size of a squared error, if the targets are amounts, and otherwise 1."""
        amounts = self.train.labels.is_floating_point() and len(self.train) > 1
        return (float(self.train.labels.var()) or 1.0) if amounts else 1.0

    def needs_classes(self, who: str) -> None:
        if not self.classes or self.train.samples.labels.ndim != 1:
            raise InputError(
                f"{who} needs one class for each sample: for amounts, see mean-disparity"
            )

    def needs_labels(self, who: str) -> None:
        if self.train.labelled is not None:
            raise InputError(f"{who} needs a label for every sample, and some have none")


def numbered(inputs: Tensor, labels: Tensor, ids: Tensor) -> Samples:
    """Samples under `ids`, such as a table's row numbers, so that results name those."""
    return Samples(_ById(inputs, ids), _spread(labels, ids), ids)


def _spread(values: Tensor, ids: Tensor) -> Tensor:
    return values.new_zeros(int(ids.max()) + 1).index_copy_(0, ids, values)


class _ById:
    def __init__(self, rows: Tensor, ids: Tensor) -> None:
        self.rows, self.positions = rows, _spread(torch.arange(len(ids)), ids)

    def __getitem__(self, ids: Tensor) -> Tensor:
        return self.rows[self.positions[ids]]


class Batch:
    """Some samples before a model. The objective and all requirements share one forward pass."""

    def __init__(
        self, model: nn.Module, task: Task, part: Part, rows: Tensor, done: float = 1.0
    ) -> None:
        self.model, self.task, self.part, self.rows = model, task, part, rows
        self.done = done
        """The share of training that is over."""
        device, dtype = placement(model)
        inputs, labels = part.samples.take(rows)
        self.inputs = inputs.to(device, dtype)
        self.labels = labels.to(device, dtype if labels.is_floating_point() else None)

    @property
    def groups(self) -> Tensor | None:
        groups = self.part.groups
        return None if groups is None else groups[self.rows].to(self.inputs.device)

    @cached_property
    def scores(self) -> Tensor:
        return self.predict(self.inputs)

    @cached_property
    def losses(self) -> Tensor:
        return self.loss(self.scores)

    def predict(self, inputs: Tensor) -> Tensor:
        """Class scores or, under a loss of the user's, the model's own output."""
        output: Tensor = called(self.model, inputs)
        return output if self.task.loss else class_scores(output)

    def loss(self, scores: Tensor) -> Tensor:
        """Each sample's loss, given scores for it or for a changed copy of it."""
        if self.task.loss is None:
            return task_loss(scores, self.labels, per_sample=True)
        losses = self.task.loss(scores, self.labels)
        if scores.shape[1:] == (1,) and losses.shape == (len(scores), len(scores)):
            losses = losses.diagonal()  # a column of outputs was broadcast over a row of targets
        if losses.shape[:1] != scores.shape[:1]:
            raise InputError("the loss must give a value for each sample: use reduction='none'")
        return losses.reshape(len(scores), -1).mean(1)

    def loss_at(self, inputs: Tensor) -> Tensor:
        """Each sample's loss, with `inputs` in place of its own."""
        return self.loss(self.predict(inputs))

    def mean(self, values: Tensor) -> Tensor:
        """The mean over the batch, which other processes may each hold a part of."""
        return values.mean()

    def deployed(self) -> AbstractContextManager[None]:
        """Eval mode: no dropout, and batch statistics neither used nor changed."""
        return in_eval_mode(self.model)


@dataclass(frozen=True)
class Contrast:
    """Makes each constraint sign·(the mean over `members` − ratio·the mean over `peers`)."""

    members: Tensor
    """A mask of shape (cells, constraints)."""
    peers: Tensor
    """A mask that includes all of the members, or none of them."""
    signs: Tensor
    ratio: float = 1.0
    cells: Tensor | None = None
    """Each sample's row in the masks. By default each sample has a row of its own."""
    counts: Tensor | None = None
    """The samples in each cell, if those are counted as a stream comes and not from `cells`."""

    @cached_property
    def cell_of(self) -> Tensor:
        return torch.arange(len(self.members)) if self.cells is None else self.cells

    @cached_property
    def sizes(self) -> Tensor:
        """The samples in each cell."""
        if self.counts is not None:
            return self.counts
        return self.cell_of.bincount(minlength=len(self.members)).double()

    def count(self, mask: Tensor) -> Tensor:
        """The samples that each of a mask's columns takes in."""
        return self.sizes @ mask.double()

    def sums(self, values: Tensor) -> Tensor:
        """From a row for each sample to a row for each cell."""
        sums = values.new_zeros(len(self.members), values.shape[1])
        return sums.index_add_(0, self.cell_of, values)

    @cached_property
    def coefficients(self) -> Tensor:
        """By cell, weights under which a batch's mean is an unbiased estimate of a constraint."""
        own, all_ = (self.count(m) / self.sizes.sum() for m in (self.members, self.peers))
        weights = self.members / own - self.ratio * (self.peers / all_)
        return (self.signs * weights).where(own * all_ > 0, 0)


@dataclass(frozen=True)
class Adversary:
    """Marks a requirement as a claim of robustness, which the default suite of attacks judges."""

    threat: Mapping[str, Any]
    """Keywords of `evaluate`, such as `norm` and `eps`."""
    highest_loss: Callable[[Batch, Tensor], Tensor]
    """Each sample's highest loss on a climb from the given points, which are within the threat."""


@dataclass(frozen=True)
class Requirement:
    """Constraints of the form value ≤ level, each with a multiplier."""

    names: tuple[str, ...]
    level: float
    values: Callable[[Batch], Tensor]
    """Differentiable: (samples,), (samples, constraints), or one number for the whole batch."""
    judged: Callable[[Batch], Tensor] | None = None
    """The true values, if `values` is a proxy. They move the multipliers and decide what is met."""
    per_sample: bool = False
    """Whether the level binds every sample, or else the mean."""
    contrast: Callable[[Part], Contrast] | None = None
    budget: float = inf
    """The most that the multipliers of constraints on means may add up to."""
    adversary: Adversary | None = None
    conditional: bool = False
    """Whether `judged` gives NaN for the samples that its mean leaves out."""
    groups: tuple[tuple[int, ...], ...] = ()
    """The groups that each constraint is about, so that a verdict can name one that is small."""
    positive: str | None = None
    """The class whose rate it binds, for the verdict to name."""
    scale: float | None = None
    """The size of a large violation, where the level doesn't tell."""
    rate: float = 1.0
    """Scales the multipliers' steps, for values that aren't of about the size of 1."""
    limits: tuple[float, float] = (-inf, inf)
    """The range that a sample's value can't leave. The verdict assumes an end that is infinite."""
    columns: tuple[int, ...] = ()
    """For a contrast: the column of `values` that each constraint reads, if some share one."""
    strata: tuple[int, ...] = ()
    """The stratum that each constraint is about, if it is about one."""

    @property
    def unit(self) -> float:
        """The size against which a violation counts as small or large."""
        return self.scale or abs(self.level) or 1.0


@runtime_checkable
class Constraint(Protocol):
    def requirement(self, task: Task) -> Requirement:
        """What this constraint demands on `task`. Raises `InputError` if it doesn't apply."""


@runtime_checkable
class PredictionConstraint(Protocol):
    """A constraint that can say that it reads only the outputs of the model that it binds."""

    @property
    def from_predictions(self) -> bool:
        """Whether it never runs that model on inputs of its own, nor reads its weights."""


@runtime_checkable
class PreviousModelConstraint(Protocol):
    """A constraint that compares the model with an earlier one."""

    @property
    def previous(self) -> Callable[..., Any] | None:
        """The earlier model, to be run on the inputs. None if the data holds its predictions."""


@runtime_checkable
class PositiveClassConstraint(Protocol):
    """A constraint on the rates of one class, which an audit can name for it."""

    def with_default_positive(self, name: str) -> Constraint:
        """Return this constraint with `name` as its positive class, unless it has one already."""


@runtime_checkable
class StratifiedConstraint(Protocol):
    """A constraint that can compare groups inside each value of a column."""

    @property
    def within(self) -> str | None:
        """That column, which the harness reads into `Task.strata`, or None."""


@runtime_checkable
class ColumnConstraint(Protocol):
    """A constraint on a column of the inputs, which must then be the rows of a table."""

    @property
    def column(self) -> str | tuple[int, ...] | None:
        """The column's name, or the positions of its features."""


@runtime_checkable
class AmountConstraint(Protocol):
    """A constraint that can say that it is meant for regression."""

    @property
    def for_amounts(self) -> bool:
        """Whether it needs a model that predicts amounts rather than classes."""


def reads_only_outputs(constraint: Constraint) -> bool:
    """Say whether `constraint` needs nothing of the model but its outputs on the data."""
    return isinstance(constraint, PredictionConstraint) and constraint.from_predictions


def needs_inputs(constraint: Constraint) -> bool:
    """Say whether `constraint` runs any model, so that stored predictions can't decide it."""
    if isinstance(constraint, PreviousModelConstraint) and constraint.previous is not None:
        return True
    return not reads_only_outputs(constraint)


@runtime_checkable
class DualAscentTrainer(Protocol):
    """A trainer that learns its multipliers, so that a report can show what they mean."""

    @property
    def dual_rate(self) -> float:
        """The step size of the ascent."""


@runtime_checkable
class OptimiserTrainer(Protocol):
    """A trainer whose optimiser the user chooses."""

    @property
    def optimiser(self) -> Any:
        """The choice. If it is an optimiser's instance, the trainer can train only one model."""
