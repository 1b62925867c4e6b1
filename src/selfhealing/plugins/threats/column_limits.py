"""Limits on the columns of a table, by name and in each column's own units."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from selfhealing._internal.tables.encoding import Categorical, Encoding, Numeric, find_column
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin, parse
from selfhealing.api.region import Region, WeightedRegion
from selfhealing.api.threat import Ball, Bounds, edges


class Columns(Plugin):
    """What a threat means when its `eps` is a table of columns. All others stay as they are.

    The report has a table of the changes by column, and `samples.jsonl` has each sample's, such as
    `change in age`. Numbers may change by fractions, so for whole numbers the figure errs low. With
    `l2` or `l1`, the columns share one budget. In Python, give the same mappings as `eps` and
    `bounds`, with a DataFrame of numbers that the model takes as they are, and read
    `result.changes`.
    """

    norm: Literal["linf", "l2", "l1"] = "linf"
    """How the changes add up, each counted in its own column's budget."""
    eps: dict[str, Literal["any"] | Number] = Field(min_length=1)
    """The most that each column may change by. `"any"` lets a categorical one take any value."""
    bounds: dict[str, tuple[Number, Number]] = Field(default_factory=dict)
    """The range that a column must stay in, such as `{ age = [17, 90] }`."""
    encoding: Encoding | None = Field(default=None, exclude=True)
    """The table's columns, which come from the data."""

    @property
    def settings(self) -> dict[str, Any]:
        options = self.model_dump(mode="json")
        return options if self.bounds else {"norm": self.norm, "eps": options["eps"]}

    def for_table(self, encoding: Encoding, bounds: Mapping[str, Any]) -> "Columns":
        if twice := self.bounds.keys() & bounds:
            raise InputError(f"the bounds of {min(twice)!r} are given twice: keep one")
        table = {"encoding": encoding, "bounds": {**bounds, **self.bounds}}
        return parse(type(self), {**dict(self), **table})

    def around(self, inputs: Tensor, bounds: Bounds) -> Region:
        weights, groups = torch.zeros(inputs.shape[1], dtype=inputs.dtype), []
        limits = edges(bounds, inputs) or (-inf, inf)
        low, high = (inputs.new_zeros(inputs.shape[1]) + limit for limit in limits)
        for column, place, budget in self._locate_columns(self.eps):
            if isinstance(column, Categorical):
                if budget not in ("any", 0) or self.norm != "linf":
                    raise InputError(f'{column.name!r} is categorical: give it "any", under linf')
                weights[place], low[place], high[place] = float(budget == "any"), 0, 1
                if budget == "any":
                    groups.append(place)
            elif budget == "any":
                raise InputError(f"{column.name!r} holds numbers: give the most it may change by")
            else:
                weights[place] = budget / column.scale
        for column, place, (least, most) in self._locate_columns(self.bounds):
            if not isinstance(column, Numeric) or least > most:
                raise InputError(f"the bounds of {column.name!r} must be numbers from low to high")
            low[place] = (least - column.mean) / column.scale
            high[place] = (most - column.mean) / column.scale
        if ((inputs < low - 1e-5 * low.abs()) | (inputs > high + 1e-5 * high.abs())).any():
            raise InputError(f"some rows lie outside the bounds of {', '.join(self.bounds)}")
        ball = Ball(norm=self.norm, eps=weights).around(inputs, None)
        return Row(inputs, ball.norm, ball.radius, (low, high), weights.to(inputs), tuple(groups))

    def changes(self, before: Tensor, after: Tensor) -> dict[str, list[Any]]:
        """Return how each named column changed in each row: by an amount, or to a category."""
        by_column: dict[str, list[Any]] = {}
        for column, place, _ in self._locate_columns(self.eps):
            old, new = before[:, place], after[:, place]
            if isinstance(column, Numeric):
                by_column[column.name] = (
                    ((new - old)[:, 0] * column.scale).round(decimals=4).tolist()
                )
            else:
                pairs = zip(new.argmax(1).tolist(), (old != new).any(1).tolist(), strict=True)
                by_column[column.name] = [
                    column.categories[code] if moved else "" for code, moved in pairs
                ]
        return by_column

    def _locate_columns(
        self, by_name: Mapping[str, Any]
    ) -> list[tuple[Categorical | Numeric, slice, Any]]:
        """Return the column, its features' place in a row, and the value, for each name."""
        if self.encoding is None:
            raise InputError("limits by column name need a table: a DataFrame, or a table's file")
        places, start = {}, 0
        for column in self.encoding.columns:
            end = start + len(column.features)
            places[column.name] = column, slice(start, end)
            start = end
        return [(*places[find_column(name, places)], value) for name, value in by_name.items()]


@dataclass(frozen=True)
class Row(WeightedRegion):
    """Numbers within their budgets and, in each of `groups`, exactly one category."""

    groups: tuple[slice, ...]

    @property
    def category_groups(self) -> tuple[slice, ...]:
        return self.groups

    @property
    def attack(self) -> str:
        return "categories" if self.groups else super().attack

    def pinned(self, rows: Tensor, preference: Tensor) -> WeightedRegion:
        """Return the region of `rows` in which only numbers move, with the preferred categories."""
        centre, weights = (
            self._with_preferred_categories(self.centre[rows], preference),
            self.weights.clone(),
        )
        for group in self.groups:
            weights[group] = 0
        return WeightedRegion(centre, self.norm, self.radius[rows], self.bounds, weights)

    def size(self, vectors: Tensor, dual: bool = False) -> Tensor:
        """Return each sample's norm, or 2 if its change leaves anything but one category."""
        size = super().size(vectors, dual)
        for group in self.groups if not dual else ():
            after = self.centre[:, group].to(vectors) + vectors[:, group]
            one_category = (after.sum(1) == 1) & (after.count_nonzero(1) == 1)
            size = size.where(one_category | (vectors[:, group] == 0).all(1), 2)
        return size

    def project(self, points: Tensor) -> Tensor:
        return self._with_preferred_categories(super().project(points), points)

    def furthest(self, direction: Tensor) -> Tensor:
        return self._with_preferred_categories(super().furthest(direction), direction)

    def ascend(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Take one step. A long one may change a category, and a short one keeps it."""
        steepest = gradient.abs().amax(1, keepdim=True).clamp(min=1e-37)
        preference = points + 8 * size**2 * gradient / steepest
        return self._with_preferred_categories(super().ascend(points, gradient, size), preference)

    def random(self) -> Tensor:
        return self._with_preferred_categories(super().random(), torch.rand_like(self.centre))

    def uniform(self) -> Tensor:
        return self._with_preferred_categories(super().uniform(), torch.rand_like(self.centre))

    def mutate(self, points: Tensor, patch: Tensor, area: float) -> Tensor:
        """Return a random search's next try, with one categorical column redrawn on average."""
        preference = points.clone()
        for group in self.groups:
            redrawn = torch.rand_like(points[:, :1]) < 1 / len(self.groups)
            preference[:, group] += 1e3 * redrawn * torch.rand_like(points[:, group])
        return self._with_preferred_categories(super().mutate(points, patch, area), preference)

    def _with_preferred_categories(self, points: Tensor, preference: Tensor) -> Tensor:
        """Set each group of `points` to the category with the highest `preference`, in place."""
        for group in self.groups:
            points[:, group] = functional.one_hot(
                preference[:, group].argmax(1), group.stop - group.start
            )
        return points
