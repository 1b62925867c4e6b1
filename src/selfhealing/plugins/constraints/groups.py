"""Constraints that compare groups: with everyone, or with each other."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import permutations
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field

from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin
from selfhealing.api.requirements import Contrast, Part, Requirement, Task
from selfhealing.plugins.constraints.decisions import Name, position

_MOST_WEIGHTS = 2**28
"""Rows times constraints: each has a float64 weight, so this is 2 GiB."""


class GroupComparison(NamedTuple):
    """sign·(a group's mean − another's), or less everyone's if `other` is None."""

    group: int
    other: int | None
    sign: int
    truly_positive: bool | None = None
    """Restricts it to the samples whose label is, or isn't, the positive class."""

    @property
    def groups(self) -> tuple[int, ...]:
        return (self.group,) if self.other is None else (self.group, self.other)

    def title(self, task: Task) -> str:
        side = "above" if self.sign > 0 else "below"
        other = "" if self.other is None else f" {task.groups[self.other]}"
        return f"{task.groups[self.group]}, {side}{other}"


def contrast_of(
    comparisons: Sequence[GroupComparison], positive: int = 0, ratio: float = 1.0
) -> Callable[[Part], Contrast]:
    @lru_cache(maxsize=1)  # training measures the same part after every epoch
    def contrast(part: Part) -> Contrast:
        if len(part) * len(comparisons) > _MOST_WEIGHTS:
            raise InputError(
                f"{len(comparisons):,} constraints on {len(part):,} rows are over the limit of "
                f"{_MOST_WEIGHTS:,} for their product: name fewer `groups`"
            )
        groups, labels, members, peers = part.groups, part.labels, [], []
        assert groups is not None
        for each in comparisons:
            among = torch.ones(len(part), dtype=torch.bool)
            if each.truly_positive is not None:
                among = (labels == positive) == each.truly_positive
            members.append(among & (groups == each.group))
            peers.append(among if each.other is None else among & (groups == each.other))
        signs = torch.tensor([each.sign for each in comparisons])
        return Contrast(torch.stack(members, 1), torch.stack(peers, 1), signs, ratio)

    return contrast


class OverGroups(Plugin):
    from_predictions: ClassVar[bool] = True

    level: Number = Field(ge=0)
    """The most by which a group may differ from everyone."""
    groups: tuple[Name, ...] | None = Field(default=None, min_length=1)
    """The groups that it binds. The default is all."""

    def chosen(self, task: Task, who: str) -> list[int]:
        if len(task.groups) < 2:
            raise InputError(f"{who} needs two or more groups: give the data's `groups`")
        return [position("group", name, task.groups) for name in self.groups or task.groups]

    def pairs(self, task: Task, who: str) -> list[tuple[int, int]]:
        if not (found := list(permutations(self.chosen(task, who), 2))):
            raise InputError(f"{who} compares groups with each other: name two or more")
        return [(first, second) for first, second in found]


class LossDisparity(OverGroups):
    """A group's mean loss ≤ everyone's + level (Shen et al., 2022). Clients are groups.

    The multipliers add up to at most 1. Beyond that the Lagrangian would reward raising other
    groups' losses, without bound.
    """

    def requirement(self, task: Task) -> Requirement:
        return self._bounded(task, "loss-disparity", "excess loss", ratio=1.0, budget=1.0)

    def _bounded(self, task: Task, who: str, what: str, ratio: float, budget: float) -> Requirement:
        comparisons = [GroupComparison(group, None, 1) for group in self.chosen(task, who)]
        task.needs_labels(who)
        return Requirement(
            tuple(f"{what} of {task.groups[each.group]}" for each in comparisons),
            self.level,
            lambda batch: batch.losses,
            contrast=contrast_of(comparisons, ratio=ratio),
            budget=budget,
            groups=tuple(each.groups for each in comparisons),
            rate=1 / task.target_variance,
        )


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
        return Requirement(
            tuple(f"mean prediction of {each.title(task)}" for each in comparisons),
            self.level,
            lambda batch: batch.scores.reshape(len(batch.rows), -1).mean(1),
            contrast=contrast_of(comparisons),
            groups=tuple(each.groups for each in comparisons),
        )
