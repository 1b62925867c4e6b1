"""Constraints that compare groups: with everyone, or with each other."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import permutations
from math import inf, prod
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import Field

from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin
from selfhealing.api.requirements import Contrast, Part, Requirement, Task, squared_error
from selfhealing.plugins.constraints.capped import Capped
from selfhealing.plugins.constraints.decisions import Name, position

_MOST_WEIGHTS = 2**25
"""Constraints times kinds of row. Each has a few float64 values, so this is about 1 GiB."""


class GroupComparison(NamedTuple):
    """sign·(a group's mean − another's), or less everyone's if `other` is None."""

    group: int
    other: int | None
    sign: int
    truly_positive: bool | None = None
    """Restricts it to the samples whose label is, or isn't, the positive class."""
    stratum: int | None = None
    """Restricts it to the samples of one stratum."""

    @property
    def groups(self) -> tuple[int, ...]:
        return (self.group,) if self.other is None else (self.group, self.other)

    def who(self, task: Task) -> str:
        where = "" if self.stratum is None else f" in {task.strata[self.stratum]}"
        return task.groups[self.group] + where

    def title(self, task: Task) -> str:
        side = "above" if self.sign > 0 else "below"
        other = "" if self.other is None else f" {task.groups[self.other]}"
        return f"{self.who(task)}, {side}{other}"


def compared(
    task: Task, comparisons: Sequence[GroupComparison], positive: int = 0, ratio: float = 1.0
) -> dict[str, Any]:
    """The fields of a requirement that makes these comparisons.

    Rows of one group, stratum and label count alike, so each such cell has one row in the masks.
    """
    labelled, stratified = (each is not None for each in comparisons[0][3:])
    shape = (len(task.groups), len(task.strata) if stratified else 1, 1 + labelled)
    _check_size(len(comparisons), prod(shape))
    group, stratum, truth = torch.cartesian_prod(*map(torch.arange, shape)).T[:, :, None]
    fields = [[-1 if x is None else int(x) for x in each] for each in comparisons]
    own, other, signs, of, where = torch.tensor(fields).T
    among = ((of < 0) | (truth == of)) & ((where < 0) | (stratum == where))
    members, peers = among & (group == own), among & ((other < 0) | (group == other))

    @lru_cache(maxsize=1)  # training measures the same part after every epoch
    def contrast(part: Part) -> Contrast:
        assert part.groups is not None
        cells = part.groups * shape[1] + (part.strata if stratified else 0)  # type: ignore[operator]
        cells = 2 * cells + (part.labels == positive) if labelled else cells
        return Contrast(members, peers, signs, ratio, cells)

    strata = tuple(each.stratum for each in comparisons if each.stratum is not None)
    groups = tuple(each.groups for each in comparisons)
    return {"contrast": contrast, "groups": groups, "strata": strata}


def _check_size(constraints: int, cells: int) -> None:
    if constraints * cells > _MOST_WEIGHTS:
        raise InputError(
            f"{constraints:,} constraints on {cells:,} kinds of row are over the limit of "
            f"{_MOST_WEIGHTS:,} for their product: name fewer `groups`, or merge some"
        )


class OverGroups(Plugin):
    from_predictions: ClassVar[bool] = True

    level: Number = Field(ge=0)
    """The most by which a group may differ from everyone."""
    groups: tuple[Name, ...] | None = Field(default=None, min_length=1)
    """The groups that it binds. The default is all."""
    within: Name | None = None
    """A column, inside each of whose values the groups are compared."""

    def stratified(self, task: Task, comparisons: list[GroupComparison]) -> list[GroupComparison]:
        """`comparisons`, once for each stratum if they are to be made inside strata."""
        if self.within is not None and not task.strata:
            raise InputError(f"there is no column {self.within!r} here: give its values as within=")
        if not task.strata or (task.within is not None and self.within is None):
            return comparisons
        count = len(task.strata)
        _check_size(count * len(comparisons), count * len(task.groups))
        return [each._replace(stratum=at) for at in range(count) for each in comparisons]

    def chosen(self, task: Task, who: str) -> list[int]:
        if len(task.groups) < 2:
            raise InputError(f"{who} needs two or more groups: give the data's `groups`")
        return [position("group", name, task.groups) for name in self.groups or task.groups]

    def pairs(self, task: Task, who: str) -> list[tuple[int, int]]:
        if not (found := list(permutations(self.chosen(task, who), 2))):
            raise InputError(f"{who} compares groups with each other: name two or more")
        return [(first, second) for first, second in found]


class LossDisparity(OverGroups, Capped):
    """A group's mean loss ≤ everyone's + level (Shen et al., 2022). Clients are groups.

    The multipliers add up to at most 1. Beyond that the Lagrangian would reward raising other
    groups' losses, without bound.
    """

    def requirement(self, task: Task) -> Requirement:
        return self._bounded(task, "loss-disparity", "excess loss", ratio=1.0, budget=1.0)

    def _bounded(self, task: Task, who: str, what: str, ratio: float, budget: float) -> Requirement:
        comparisons = [GroupComparison(group, None, 1) for group in self.chosen(task, who)]
        comparisons = self.stratified(task, comparisons)
        task.needs_labels(who)
        least = 0.0 if task.loss in (None, squared_error) else -inf
        requirement = Requirement(
            tuple(f"{what} of {each.who(task)}" for each in comparisons),
            self.level,
            lambda batch: batch.losses,
            budget=budget,
            rate=1 / task.target_variance,
            limits=(least, inf),
            **compared(task, comparisons, ratio=ratio),
        )
        return self.capped(requirement)


class GroupLoss(LossDisparity):
    """Each group's mean loss ≤ level: the bounded group loss of Agarwal et al. (2019)."""

    level: Number = Field(ge=0)
    """The most that a group's mean loss may be. For a number, that is its squared error."""

    def requirement(self, task: Task) -> Requirement:
        return self._bounded(task, "group-loss", "loss", ratio=0.0, budget=torch.inf)


class MeanDisparity(OverGroups):
    """|E[ŷ | group] − E[ŷ]| ≤ level, for each group: parity for a predicted number."""

    for_amounts: ClassVar[bool] = True

    def requirement(self, task: Task) -> Requirement:
        groups = self.chosen(task, "mean-disparity")
        if task.classes and not task.train.labels.is_floating_point():
            raise InputError("mean-disparity is for predicted amounts: use demographic-parity")
        comparisons = [GroupComparison(group, None, sign) for group in groups for sign in (1, -1)]
        comparisons = self.stratified(task, comparisons)
        return Requirement(
            tuple(f"mean prediction of {each.title(task)}" for each in comparisons),
            self.level,
            lambda batch: batch.scores.reshape(len(batch.rows), -1).mean(1),
            **compared(task, comparisons),
        )
