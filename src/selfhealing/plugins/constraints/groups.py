"""Constraints that compare each group with everyone."""

from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from selfhealing.api.errors import InputError, unknown
from selfhealing.api.options import Number, Plugin
from selfhealing.api.requirements import Batch, Contrast, Part, Requirement, Task
from selfhealing.api.scores import margin

_Name = Annotated[str, Field(coerce_numbers_to_str=True)]
_Cell = tuple[int, bool | None, int]
"""A group, whether the label is the positive class (None for any label), and a sign."""


def _position(what: str, name: str, known: tuple[str, ...]) -> int:
    folded = [each.casefold() for each in known]
    if name.casefold() not in folded:
        raise unknown(what, name, known)
    return folded.index(name.casefold())


def _contrast(cells: list[_Cell], positive: int, part: Part) -> Contrast:
    assert part.groups is not None
    everyone = torch.ones(len(part), dtype=torch.bool)
    peers = [everyone if of is None else (part.labels == positive) == of for _, of, _ in cells]
    members = [part.groups == group for group, _, _ in cells]
    among = torch.stack(peers, 1)
    return Contrast(torch.stack(members, 1) & among, among, torch.tensor([c[2] for c in cells]))


class _Disparity(Plugin):
    level: Number = Field(ge=0)
    """The most by which a group may differ from everyone."""
    groups: tuple[_Name, ...] | None = Field(default=None, min_length=1)
    """The groups that it binds. The default is all."""

    def chosen(self, task: Task, who: str) -> list[int]:
        if len(task.groups) < 2:
            raise InputError(f"{who} needs two or more groups: give a table, or (x, y, groups)")
        return [_position("group", name, task.groups) for name in self.groups or task.groups]


class RateDisparity(_Disparity):
    """|P(ŷ = positive | group) − P(ŷ = positive)| ≤ level, for each group.

    Gradients come from σ(sharpness · margin) in place of ŷ, with margins scaled to a root mean
    square of 1 so that mere loss of confidence gains nothing. Multipliers follow the true rates.
    """

    level: Number = Field(ge=0, le=1)
    """The most by which a group's rate may differ from everyone's."""
    criterion: Literal["parity", "opportunity", "odds"] = "parity"
    """Rates among all samples, among the truly positive, or within each true label."""
    positive: _Name | None = None
    """The class whose rate is compared. The default is the second of two."""
    side: Literal["both", "above", "below"] = "both"
    """The direction in which a group's rate is limited."""
    sharpness: Number = Field(default=5.0, gt=0)
    """The slope of the sigmoid that stands in for a decision."""

    def requirement(self, task: Task) -> Requirement:
        groups = self.chosen(task, "rate-disparity")
        if task.loss is not None:
            raise InputError("rate-disparity needs class scores: leave the loss at its default")
        if self.positive is None and len(task.classes) != 2:
            raise InputError(f"rate-disparity needs `positive`, with {len(task.classes)} classes")
        if self.criterion != "parity":
            task.needs_labels(f"the criterion {self.criterion!r}")
        positive = 1 if self.positive is None else _position("class", self.positive, task.classes)
        rates: dict[bool | None, str] = {None: "rate"}
        if self.criterion != "parity":
            rates = {True: "true positive rate"}
        if self.criterion == "odds":
            rates[False] = "false positive rate"
        sides = {s: n for s, n in ((1, "above"), (-1, "below")) if self.side in ("both", n)}
        cells = [(group, of, sign) for group in groups for of in rates for sign in sides]

        def proxy(batch: Batch) -> Tensor:
            lead = -margin(batch.scores, torch.full_like(batch.labels, positive))
            return (self.sharpness * lead * (lead.square().mean() + 1e-4).rsqrt()).sigmoid()

        return Requirement(
            tuple(f"{rates[of]} of {task.groups[g]}, {sides[sign]}" for g, of, sign in cells),
            self.level,
            proxy,
            judged=lambda batch: (batch.scores.argmax(1) == positive).float(),
            contrast=partial(_contrast, cells, positive),
        )


class LossDisparity(_Disparity):
    """A group's mean loss ≤ everyone's + level (Shen et al., 2022). Clients are groups.

    The multipliers add up to at most 1. Beyond that the Lagrangian would reward raising other
    groups' losses, without bound.
    """

    def requirement(self, task: Task) -> Requirement:
        groups = self.chosen(task, "loss-disparity")
        task.needs_labels("loss-disparity")
        return Requirement(
            tuple(f"excess loss of {task.groups[group]}" for group in groups),
            self.level,
            lambda batch: batch.losses,
            contrast=partial(_contrast, [(group, None, 1) for group in groups], 0),
            budget=1.0,
        )
