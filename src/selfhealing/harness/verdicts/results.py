"""Where each constraint stands after training, and that in plain words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from selfhealing.harness.stats import Interval, Share
from selfhealing.harness.verdicts.intervals import shown

Status = Literal["met", "relaxed", "not met", "undecided", "looks infeasible"]


@dataclass(frozen=True)
class RequirementResult:
    name: str
    level: float
    train: Interval
    """The value that the level binds: a mean or, for a per-sample requirement, the worst."""
    held_out: Interval | None
    multiplier: float | None
    """The loss's fall for each unit that the level rises. Per sample, it is their mean."""
    status: Status
    """On the training data."""
    relaxation: float = 0.0
    """How far `resilient` raised the level. Per sample, it is the mean."""
    train_violations: Share | None = None
    """For a per-sample requirement, the share of samples over the level."""
    held_out_violations: Share | None = None
    reason: str = ""
    """Why it is undecided."""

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

    def cells(self) -> list[str]:
        level = f"{self.level:.3g}"
        level += f" → {self.level + self.relaxation:.3g}" if self.status == "relaxed" else ""
        values = [
            "" if value is None else shown(value) if over is None else _worst(value, over)
            for value, over in (
                (self.train, self.train_violations),
                (self.held_out, self.held_out_violations),
            )
        ]
        multiplier = "" if self.multiplier is None else f"{self.multiplier:.3g}"
        return [self.name, level, *values, multiplier, self.status]


def _worst(value: Interval, over: Share) -> str:
    return f"worst {shown(value)}; {round(over.value * over.n):,} of {over.n:,} over"


COLUMNS = ["requirement", "level", "training", "held out", "multiplier", "status"]


def as_text(results: Sequence[RequirementResult]) -> list[str]:
    """Their table and their verdict."""
    table = pd.DataFrame([each.cells() for each in results], columns=COLUMNS)
    return [table.to_string(index=False), verdict(results)] if results else []


def looks_infeasible(slacks: Sequence[float], multipliers: Sequence[float]) -> bool:
    """Violated over the last three quarters, by a gap that a doubled multiplier didn't halve."""
    start = len(slacks) // 4
    stuck = min(slacks[start:]) > max(0.0, slacks[start] / 2)
    return len(slacks) >= 4 and stuck and multipliers[-1] > 2 * multipliers[start]


def verdict(results: Sequence[RequirementResult]) -> str:
    def listed(chosen: Sequence[RequirementResult]) -> str:
        each = [f"{s.name} ({s.train.value:.4g}, level {s.level:.4g})" for s in chosen[:3]]
        return "; ".join(each) + (f"; and {len(chosen) - 3} more" if len(chosen) > 3 else "")

    said = []
    for status, sentence in (
        (
            "looks infeasible",
            "Looks infeasible: {}. The gap stayed as its multiplier grew, so raise the level, "
            "enlarge the model or train longer.",
        ),
        ("not met", "Not met on the training data: {}."),
        ("relaxed", "Relaxed: {}."),
    ):
        if chosen := [each for each in results if each.status == status]:
            said.append(sentence.format(listed(chosen)))
    said += [f"Undecided: {s.name}, as {s.reason}." for s in results if s.status == "undecided"]
    if results and not said:
        said.append("Every requirement is met on the training data.")
    met = [each for each in results if each.status == "met"]
    if failing := [each.name for each in met if each.fails_held_out]:
        said.append(f"Not met on held-out data, beyond the interval: {'; '.join(failing)}.")
    for each in met:
        if (over := each.held_out_violations) is not None and over.value > 0:
            count = round(over.value * over.n)
            said.append(
                f"The {each.name} is over its level on {count} of {over.n} held-out samples."
            )
    return " ".join(said)
