"""Group fairness of a classifier's decisions, under the usual names."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field

from selfhealing.api.errors import InputError
from selfhealing.api.options import Number
from selfhealing.api.requirements import Requirement, Task
from selfhealing.plugins.constraints.decisions import Name, OnPositiveClass, position, predicted
from selfhealing.plugins.constraints.groups import GroupComparison, OverGroups, compared

_RATES: dict[str, dict[bool | None, str]] = {
    "parity": {None: "rate"},
    "opportunity": {True: "true positive rate"},
    "odds": {True: "true positive rate", False: "false positive rate"},
}
_TITLES = {
    "parity": "demographic parity",
    "opportunity": "equal opportunity",
    "odds": "equalised odds",
}


class _OnRates(OnPositiveClass, OverGroups):
    def _on_rates(
        self,
        task: Task,
        names: Sequence[str],
        comparisons: Sequence[GroupComparison],
        positive: int,
        ratio: float | None = None,
    ) -> Requirement:
        return Requirement(
            tuple(names),
            self.level if ratio is None else 0.0,
            lambda batch: self.softly(batch, positive),
            judged=lambda batch: (predicted(batch) == positive).float(),
            # The room below a ratio's level is (1 − ratio)·rate, and a rate is about a half.
            scale=None if ratio is None else (1 - ratio) / 2,
            positive=task.classes[positive],
            **compared(task, comparisons, positive, ratio or 1.0),
        )


class RateDisparity(_OnRates):
    """|P(ŷ = positive | group) − P(ŷ = positive)| ≤ level, for each group."""

    level: Number = Field(ge=0, le=1)
    """The most by which a group's rate may differ from everyone's."""
    criterion: Literal["parity", "opportunity", "odds"] = "parity"
    """Rates among all samples, among the truly positive, or within each true label."""
    side: Literal["both", "above", "below"] = "both"
    """The direction in which a group's rate is limited."""
    pairwise: bool = False
    """Compare each group with each other group, which bounds the highest rate less the lowest."""
    classes: tuple[Name, ...] | None = Field(default=None, min_length=1)
    """For parity among three or more classes: those whose rates it binds. The default is all."""

    def requirement(self, task: Task) -> Requirement:
        who, rates = _TITLES[self.criterion], _RATES[self.criterion]
        groups = self.chosen(task, who)
        symmetric = self.criterion != "opportunity" and (self.side == "both" or self.pairwise)
        task.needs_classes(who)
        several = self.criterion == "parity" and symmetric and len(task.classes) > 2
        if self.classes and not several:
            raise InputError(
                "`classes` is for two-sided parity among three or more: set `positive`"
            )
        positive = 0 if several and not self.positive else self.positive_class(task, who, symmetric)
        if self.criterion != "parity":
            task.needs_labels(who)
        signs = {"both": (1, -1), "above": (1,), "below": (-1,)}[self.side]
        if self.pairwise:
            pairs = self.pairs(task, who)
            comparisons = [GroupComparison(*pair, 1, of) for pair in pairs for of in rates]
        else:
            comparisons = [
                GroupComparison(g, None, s, of) for g in groups for of in rates for s in signs
            ]
        comparisons = self.stratified(task, comparisons)
        names = [f"{rates[each.truly_positive]} of {each.title(task)}" for each in comparisons]
        if several:
            return self._on_classes(task, comparisons, positive if self.positive else None)
        return self._on_rates(task, names, comparisons, positive)

    def _on_classes(
        self, task: Task, comparisons: list[GroupComparison], positive: int | None
    ) -> Requirement:
        """Equal rates of one class say nothing of how the others are shared out."""
        chosen = [position("class", each, task.classes) for each in self.classes or task.classes]
        rates = ["rate" if at == positive else f"{task.classes[at]!r} rate" for at in chosen]
        return Requirement(
            tuple(f"{rate} of {each.title(task)}" for rate in rates for each in comparisons),
            self.level,
            lambda batch: torch.stack([self.softly(batch, each) for each in chosen], 1),
            judged=lambda batch: (predicted(batch).cpu()[:, None] == torch.tensor(chosen)).float(),
            positive=None if positive is None else task.classes[positive],
            columns=tuple(at for at in range(len(chosen)) for _ in comparisons),
            **compared(task, comparisons * len(chosen)),
        )


class DemographicParity(RateDisparity):
    """Each group gets the positive class at everyone's rate, to within the level."""

    criterion: Literal["parity"] = "parity"
    """Rates are among all samples."""


class EqualOpportunity(RateDisparity):
    """Each group's true positive rate is everyone's, to within the level (Hardt et al., 2016)."""

    criterion: Literal["opportunity"] = "opportunity"
    """Rates are among the truly positive."""


class EqualisedOdds(RateDisparity):
    """Each group's true and false positive rates are everyone's, to within the level."""

    criterion: Literal["odds"] = "odds"
    """Rates are within each true label."""


class FourFifths(_OnRates):
    """Each group's rate of the favourable class ≥ level × any other group's.

    Its values are shortfalls, level·(the other's rate) − (the group's), which must be at most 0.
    """

    level: Number = Field(default=0.8, gt=0, lt=1)
    """The least that the lowest rate over the highest may be."""

    def requirement(self, task: Task) -> Requirement:
        comparisons = [GroupComparison(*pair, -1) for pair in self.pairs(task, "four-fifths")]
        comparisons = self.stratified(task, comparisons)
        positive = self.positive_class(task, "four-fifths")
        names = [
            f"rate of {each.who(task)}, below {self.level:g} × {task.groups[each.groups[1]]}"
            for each in comparisons
        ]
        return self._on_rates(task, names, comparisons, positive, ratio=self.level)
