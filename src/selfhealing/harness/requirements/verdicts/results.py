"""Where each constraint stands, and that in plain words."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd

from selfhealing.api.errors import unknown
from selfhealing.harness.core.stats import Interval, Share
from selfhealing.harness.requirements.verdicts.intervals import shown

Status = Literal["met", "not met", "undecided", "relaxed", "looks infeasible"]
COLUMNS = ["requirement", "level", "training", "held out", "bound", "multiplier", "status"]
_LISTED = 3
"""The most constraints or groups that one sentence names."""


@dataclass(frozen=True)
class RequirementResult:
    """One constraint of the form value ≤ level."""

    name: str
    level: float
    train: Interval | None
    """The value that the level binds: a mean or, for a per-sample requirement, the worst."""
    held_out: Interval | None
    multiplier: float | None
    """The loss's fall for each unit that the level rises. Per sample, it is their mean."""
    status: Status
    """In the population or, without a confidence, on the training data."""
    relaxation: float = 0.0
    """How far `resilient` raised the level. Per sample, it is the mean."""
    train_violations: Share | None = None
    """For a per-sample requirement, the share of samples over the level."""
    held_out_violations: Share | None = None
    reason: str = ""
    """Why it can't be called met, if that is not for want of rows."""
    bound: float | None = None
    """The upper confidence bound that decided. Per sample, it bounds the share over the level."""
    group: str | None = None
    """If it is undecided for want of rows: the smallest group that it involves."""
    rows: int | None = None
    """The rows of that group, or of all, that were there to decide on."""
    rows_needed: int | None = None
    """About how many it would take."""
    clipped_at: list[float] = field(default_factory=list)
    """For values without limits: those at which the bound takes them to be clipped."""

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "RequirementResult":
        """From its form in results.json."""
        kinds = {key: Share if key.endswith("violations") else Interval for key in stored}
        built: dict[str, Any] = {k: kinds[k](**v) for k, v in stored.items() if isinstance(v, dict)}
        return cls(**{**stored, **built})

    @property
    def fails_held_out(self) -> bool:
        """Whether the whole held-out interval of a mean lies over the level."""
        if self.held_out is None or self.held_out_violations is not None:
            return False
        return self.held_out.low > self.level + self.relaxation + 1e-6

    def cells(self) -> dict[str, str]:
        """Its text under each of `COLUMNS`."""
        level = f"{self.level:.3g}"
        level += f" → {self.level + self.relaxation:.3g}" if self.status == "relaxed" else ""
        values = [
            "" if value is None else shown(value) if over is None else _worst(value, over)
            for value, over in (
                (self.train, self.train_violations),
                (self.held_out, self.held_out_violations),
            )
        ]
        bound, multiplier = ("" if x is None else f"{x:.3g}" for x in (self.bound, self.multiplier))
        bound = f"{self.bound:.2%} over" if bound and self.held_out_violations else bound
        texts = [self.name, level, *values, bound, multiplier, self.status]
        return dict(zip(COLUMNS, texts, strict=True))


def _worst(value: Interval, over: Share) -> str:
    return f"worst {shown(value)}; {round(over.value * over.n):,} of {over.n:,} over"


def result_table(results: Sequence[RequirementResult]) -> pd.DataFrame:
    """Their cells, without the columns that are empty."""
    table = pd.DataFrame([each.cells() for each in results], columns=COLUMNS)
    return table.loc[:, (table != "").any()]


class Verdicts:
    """What every result with requirements offers."""

    requirements: list[RequirementResult]
    confidence: float | None
    notes: Sequence[str] = ()

    @property
    def met(self) -> bool:
        """Whether every requirement holds on new rows, with the stated confidence.

        With `confidence=None`, it is whether they hold on the training data.
        """
        return all(each.status == "met" for each in self.requirements)

    @property
    def status(self) -> Literal["met", "not met", "undecided"]:
        """Of all requirements together."""
        found = {each.status for each in self.requirements} - {"met"}
        return "met" if not found else "undecided" if found == {"undecided"} else "not met"

    @property
    def verdict(self) -> str:
        return " ".join([*_sentences(self.requirements, self.confidence), *self.notes])

    def __getitem__(self, name: str) -> RequirementResult:
        named = {each.name: each for each in self.requirements}
        if name not in named:
            raise unknown("requirement", name, named)
        return named[name]

    def _lines(self) -> list[str]:
        table = result_table(self.requirements).to_string(index=False)
        return [table, self.verdict] if self.requirements else []


def looks_infeasible(slacks: Sequence[float], multipliers: Sequence[float]) -> bool:
    """Violated over the last three quarters, by a gap that a doubled multiplier didn't halve."""
    start = len(slacks) // 4
    stuck = min(slacks[start:]) > max(0.0, slacks[start] / 2)
    return len(slacks) >= 4 and stuck and multipliers[-1] > 2 * multipliers[start]


def _joined(texts: Sequence[str]) -> str:
    more = f"; and {len(texts) - _LISTED} more" if len(texts) > _LISTED else ""
    return "; ".join(texts[:_LISTED]) + more


def _sentences(results: Sequence[RequirementResult], confidence: float | None) -> Iterator[str]:
    def value(each: RequirementResult) -> float:
        first, second = (each.held_out, each.train) if confidence else (each.train, each.held_out)
        return (first or second or Interval(0, 0, 0, 0)).value

    def room(each: RequirementResult) -> float:
        return each.level - value(each)

    def described(each: RequirementResult) -> str:
        return f"{each.name} ({value(each):.4g}, level {each.level:.4g})"

    where = "the training data" if any(each.train for each in results) else "these rows"
    if confidence:
        where = f"new rows, with {100 * confidence:g}% confidence"
    for status, sentence in (
        (
            "looks infeasible",
            "Looks infeasible: {}. The gap stayed as its multiplier grew, so raise the level, "
            "enlarge the model or train longer.",
        ),
        ("not met", f"Not met on {where}: {{}}."),
        ("relaxed", "Relaxed: {}."),
    ):
        if chosen := [each for each in results if each.status == status]:
            yield sentence.format(_joined(list(map(described, sorted(chosen, key=room)))))
    yield from _undecided([each for each in results if each.status == "undecided"])
    met = [each for each in results if each.status == "met"]
    if results and len(met) == len(results):
        yield f"Every requirement is met on {where}."
    yield from _qualified(met)


def _qualified(met: Sequence[RequirementResult]) -> Iterator[str]:
    """What else a reader of "met" must know."""
    ends = [(each.name, " and ".join(f"{x:.3g}" for x in each.clipped_at)) for each in met]
    if clipped := [f"{name} at {limits}" for name, limits in ends if limits]:
        yield (
            "No sample can bound the mean of values that have no limit, so that holds for values "
            f"which are clipped, far beyond any that were seen: {_joined(clipped)}."
        )
    if failing := [each.name for each in met if each.fails_held_out]:
        yield f"Not met on held-out data, beyond the interval: {'; '.join(failing)}."
    for each in met:
        if (over := each.held_out_violations) is not None and (over.value > 0 or each.bound):
            count = f"{round(over.value * over.n):,} of {over.n:,} held-out samples"
            most = f", and so on at most {each.bound:.2%} of new ones" if each.bound else ""
            yield f"The {each.name} is over its level on {count}{most}."


def _undecided(results: Sequence[RequirementResult]) -> Iterator[str]:
    for reason in dict.fromkeys(each.reason for each in results if each.reason):
        names = [each.name for each in results if each.reason == reason]
        yield f"Undecided, as {reason}: {_joined(names)}."
    wanting: dict[str, str] = {}
    short = [(each.rows or 0, each.rows_needed, each) for each in results if each.rows_needed]
    for rows, needed, each in sorted(short, key=lambda found: (found[0], -found[1])):
        who = f"the {each.name}" if each.group is None else f"the group {each.group!r}"
        wanting.setdefault(who, f"{who} has {rows:,} to decide on and needs about {needed:,}")
    if wanting:
        yield f"Undecided, for want of rows: {_joined(list(wanting.values()))}."
