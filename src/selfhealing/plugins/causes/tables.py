"""Faults in the pipeline of a table, each of which names its columns."""

from collections.abc import Iterator
from itertools import combinations
from math import log
from typing import ClassVar

import torch
from torch import Tensor

from selfhealing.api.cause import Cause, CleanInputs
from selfhealing.api.options import Number

_SUSPECTS = 12
"""Swaps are tried among this many columns, and units among a quarter as many."""
_RIDGE, _MOST_DEVIATIONS, _NEARLY_CONSTANT = 0.05, 10, 0.9
_FACTORS = (10, 100, 1000, 1e6, 12, 24, 60, 3600, 365.25, 2.54, 3.2808, 1.6093, 2.2046, 3.6, 1024)
"""The usual ratios of two units."""
_NEAR = 0.3
"""A usual ratio is tried if its logarithm is this near to the measured one's."""
_CHANCE = 1e-9
"""A column is stuck if clean rows would all share one value with less than this chance."""
_MISSING_SHARE = 0.2


def _suspects(recent: Tensor, clean: CleanInputs) -> list[int]:
    """Return the columns, from that which departs most from clean rows. None for other inputs."""
    if recent.ndim != 2:
        return []
    values = ((recent - clean.mean) / clean.std.clamp(min=1e-30)).nan_to_num()
    values = values.clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
    oddness = (values.var(0) + 0.01).log().square() / 2
    if clean.correlations is not None:  # each column's error, given all the others
        precision = (clean.correlations + _RIDGE * torch.eye(len(oddness))).inverse()
        oddness += ((values @ precision).square().mean(0) / precision.diagonal()).log1p()
    assert clean.commonest is not None
    # A rare category's spread varies widely by chance, so only its mean counts.
    oddness = oddness.where(clean.commonest < _NEARLY_CONSTANT, 0) + values.mean(0).square()
    return oddness.argsort(descending=True).tolist()


def _column_mask(inputs: Tensor, columns: tuple[int, ...]) -> Tensor:
    return inputs.new_tensor([column in columns for column in range(inputs.shape[1])]).bool()


class SwappedColumns(Cause):
    """Two columns have changed places."""

    columns: tuple[int, int] = (0, 1)
    """Their positions."""
    names: tuple[str, str] = ("0", "1")
    """Their names."""

    @classmethod
    def candidates(cls, recent: Tensor, clean: CleanInputs) -> Iterator[Cause]:
        for pair in combinations(_suspects(recent, clean)[:_SUSPECTS], 2):
            first, second = sorted(pair)
            yield cls(columns=(first, second), names=(clean.names[first], clean.names[second]))

    @property
    def description(self) -> str:
        return f"the columns {self.names[0]} and {self.names[1]} are swapped"

    def undone(self, inputs: Tensor) -> Tensor:
        order, (first, second) = list(range(inputs.shape[1])), self.columns
        order[first], order[second] = second, first
        return inputs[:, order]


class Unit(Cause):
    """A column x has become factor × x + offset. One that was standardised has an offset too."""

    column: int = 0
    """Its position."""
    column_name: str = "0"
    """Its name."""
    factor: Number = 1000
    """The ratio of the two units."""
    offset: Number = 0
    """What has been added."""

    @classmethod
    def candidates(cls, recent: Tensor, clean: CleanInputs) -> Iterator[Cause]:
        for column in _suspects(recent, clean)[: _SUSPECTS // 4]:
            values, mean = recent[:, column].double(), float(clean.mean[column])
            by_spread = float(values.std() / clean.std[column])
            by_mean = float(values.mean()) / mean if mean else 0.0
            if not 0 < by_spread < torch.inf:
                continue
            ratios = [by_spread, by_mean] if by_mean > 0 else [by_spread]
            usual = [
                factor
                for factor in (*_FACTORS, *(1 / factor for factor in _FACTORS))
                if any(abs(log(factor / ratio)) < _NEAR for ratio in ratios)
            ]
            usual.sort(key=lambda factor: abs(log(factor / ratios[-1])))
            options = [(factor, 0.0) for factor in (*usual, *ratios)]
            options += [(k, float(values.mean()) - k * mean) for k in (*usual[:1], by_spread)]
            name = clean.names[column]
            for factor, offset in options:
                yield cls(column=column, column_name=name, factor=factor, offset=offset)

    @property
    def description(self) -> str:
        moved = f", and moved by about {self.offset:.3g}" if self.offset else ""
        how = f"multiplied by about {self.factor:.4g}{moved}"
        return f"the column {self.column_name} has another unit: it is {how}"

    def undone(self, inputs: Tensor) -> Tensor:
        restored = (inputs - self.offset) / self.factor
        return restored.where(_column_mask(inputs, (self.column,)), inputs)


class DeadColumns(Cause):
    """Columns hold one value, or NaN. What they held is lost, so their clean means stand in."""

    is_evident: ClassVar[bool] = True
    columns: tuple[int, ...] = (0,)
    """Their positions."""
    names: tuple[str, ...] = ("0",)
    """Their names."""
    means: tuple[Number, ...] = (0.0,)
    """Their clean means."""
    missing: bool = False
    """Whether they hold NaN. Otherwise they are stuck."""

    @classmethod
    def candidates(cls, recent: Tensor, clean: CleanInputs) -> Iterator[Cause]:
        if clean.commonest is None:
            return
        missing = (~recent.isfinite()).float().mean(0) >= _MISSING_SHARE
        stuck = (recent == recent[0]).all(0) & (clean.commonest ** (len(recent) - 1) < _CHANCE)
        if columns := (missing if missing.any() else stuck).nonzero()[:, 0].tolist():
            names = tuple(clean.names[column] for column in columns)
            means = tuple(clean.mean[columns].tolist())
            yield cls(columns=tuple(columns), names=names, means=means, missing=bool(missing.any()))

    @property
    def description(self) -> str:
        state = "missing" if self.missing else "stuck at one value"
        if len(self.names) == 1:
            return f"the column {self.names[0]} is {state}"
        more = f" and {len(self.names) - _SUSPECTS} more" if len(self.names) > _SUSPECTS else ""
        return f"the columns {', '.join(self.names[:_SUSPECTS])}{more} are {state}"

    def undone(self, inputs: Tensor) -> Tensor:
        means = dict(zip(self.columns, self.means, strict=True))
        filled = inputs.new_tensor([means.get(column, 0) for column in range(inputs.shape[1])])
        return filled.where(_column_mask(inputs, self.columns), inputs)
