"""The true values of the objective and the requirements on a whole part of the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor, hypot, log10

import torch
from scipy import stats
from torch import Tensor, nn

from selfhealing.api.errors import InputError
from selfhealing.api.requirements import Batch, Contrast, Part, Requirement, Task
from selfhealing.harness.guard import in_eval_mode, seeded
from selfhealing.harness.requirements.duals import columns
from selfhealing.harness.stats import CONFIDENCE, Share

_SECTIONS = 10


@dataclass(frozen=True)
class Estimate:
    """A value from `n` samples, with its 95% interval."""

    value: float
    low: float
    high: float
    n: int

    @classmethod
    def of_mean(cls, values: Tensor) -> "Estimate":
        """Wilson's interval for outcomes of 0 or 1, and otherwise Student's."""
        if ((values == 0) | (values == 1)).all():
            return cls(**vars(Share.of(values)))
        mean, n = float(values.mean()), len(values)
        half = _half_width(values) if n > 1 else abs(mean)
        return cls(mean, mean - half, mean + half, n)

    @classmethod
    def of_contrast(cls, own: Tensor, others: Tensor, sign: float) -> "Estimate":
        """A group's mean less everyone's is a multiple of its mean less the others'.

        Those two are independent, and Newcombe's method combines their intervals.
        """
        if not len(others):
            return cls(0.0, 0.0, 0.0, len(own))
        first, second = (cls.of_mean(sign_of) for sign_of in (own, others)[:: int(sign)])
        gap, share = first.value - second.value, len(others) / (len(own) + len(others))
        below = hypot(first.value - first.low, second.high - second.value)
        above = hypot(first.high - first.value, second.value - second.low)
        return cls(share * gap, share * (gap - below), share * (gap + above), len(own))

    def __str__(self) -> str:
        size = max(abs(self.low), abs(self.high))
        form = f".{max(0, 2 - floor(log10(size)))}f" if 1e-4 < size < 1e6 else ".3g"
        interval = "" if self.low == self.high else f" [{self.low:{form}}, {self.high:{form}}]"
        return f"{self.value:{form}}{interval}"


def _half_width(values: Tensor) -> float:
    quantile = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1))
    return quantile * float(values.std()) / float(len(values) ** 0.5)


@dataclass(frozen=True)
class Reading:
    """One requirement on one part."""

    requirement: Requirement
    samples: Tensor
    """(samples, constraints). For a statistic of whole batches, its value on each tenth."""
    contrast: Contrast | None = None
    whole: Tensor | None = None
    """That statistic on the whole part."""

    @property
    def values(self) -> Tensor:
        """What each level binds: a mean, or the worst sample."""
        if self.whole is not None:
            return self.whole
        if self.requirement.per_sample:
            return self.samples.amax(0)
        weights = 1.0 if self.contrast is None else self.contrast.coefficients()
        return (self.samples * weights).mean(0)

    def estimate(self, index: int, size: int) -> Estimate | None:
        """None for a group that has no samples here. A maximum has no interval."""
        column, value = self.samples[:, index], float(self.values[index])
        if self.whole is not None or self.requirement.per_sample:
            finite = column[column.isfinite()]
            half = _half_width(finite) if self.whole is not None and len(finite) > 1 else 0.0
            return Estimate(value, value - half, value + half, size)
        if self.contrast is None:
            return Estimate.of_mean(column)
        own, peers = self.contrast.members[:, index], self.contrast.peers[:, index]
        sign = float(self.contrast.signs[index])
        return Estimate.of_contrast(column[own], column[peers & ~own], sign) if own.any() else None


@dataclass(frozen=True)
class Measurement:
    losses: Tensor
    """Of the labelled samples."""
    right: Tensor | None
    """Which of them are classified right. None under a loss of the user's."""
    readings: list[Reading]
    size: int


def measured(
    model: nn.Module, task: Task, part: Part, requirements: Sequence[Requirement], seed: int = 0
) -> Measurement:
    """In eval mode and from a fixed seed, so that the same weights give the same values."""
    width = part.samples.take(slice(1))[0].numel()
    chunks = torch.arange(len(part)).tensor_split(-(-len(part) // max(32, 2**18 // width)))
    losses, right = [], []
    found: list[list[Tensor]] = [[] for _ in requirements]
    with torch.no_grad(), in_eval_mode(model), seeded(seed):
        for rows in chunks:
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
    measurement = Measurement(torch.cat(losses).double()[known], correct, readings, len(part))
    for each in readings if measurement.losses.isfinite().all() else ():
        if not each.values.isfinite().all():
            raise InputError(f"{each.requirement.names[0]} gave NaN or infinity")
    return measurement


def _true(requirement: Requirement, batch: Batch) -> Tensor:
    return (requirement.judged or requirement.values)(batch).detach().to("cpu", torch.float64)


def _reading(
    requirement: Requirement, chunks: list[Tensor], model: nn.Module, task: Task, part: Part
) -> Reading:
    if chunks[0].ndim:
        contrast = requirement.contrast(part) if requirement.contrast else None
        return Reading(requirement, columns(torch.cat(chunks), requirement, len(part)), contrast)
    rows = torch.randperm(len(part))
    sections = [rows, *rows.tensor_split(max(1, min(_SECTIONS, len(part) // 2)))]
    values = torch.stack([_true(requirement, Batch(model, task, part, each)) for each in sections])
    return Reading(requirement, values[1:, None], whole=values[:1])
