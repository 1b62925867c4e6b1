"""`--require`: a bound that a run's results must clear with their whole interval."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from selfhealing.api.errors import InputError, unknown
from selfhealing.harness.core.wording import listed

if TYPE_CHECKING:  # which imports torch
    from selfhealing.harness.runs.kinds import RowSummary

_FORM = re.compile(
    r"\s*(?:(.+?):)??\s*([\w.]+)\s*(?:\[((?:threat|class)=.+)\])?\s*(>=|<=)\s*(-?\d*\.?\d+)\s*(%?)\s*"
)
_NEXT_SELECTOR = re.compile(r"\]\s*\[(?=threat=|class=)")
_SHARES = ("clean", "oblivious", "robust", "certified", "probabilistic", "accuracy")


@dataclass(frozen=True)
class Bound:
    text: str
    who: str | None
    key: str
    at_least: bool
    value: float
    only: Mapping[str, str]
    """The `threat` and the `class` that it binds, if not all."""

    @classmethod
    def parse(cls, text: str) -> "Bound":
        if not (found := _FORM.fullmatch(text)):
            raise InputError(
                f'--require takes a bound such as "robust>=0.6" or '
                f'"robust[threat=linf 8/255][class=cat]>=40%", not {text!r}'
            )
        who, key, selectors, relation, number, percent = found.groups()
        parts = (
            [each.partition("=") for each in _NEXT_SELECTOR.split(selectors)] if selectors else []
        )
        if len(only := {name: value.strip() for name, _, value in parts}) < len(parts):
            raise InputError(f"a bound names one threat and one class at most, unlike {text!r}")
        value = float(number) / (100 if percent else 1)
        if value > 1 and set(key.lower().split(".")) & set(_SHARES):
            raise InputError(f"{key} runs from 0 to 1: did you mean {number}%?")
        return cls(text.strip(), who and who.strip(), key.lower(), relation == ">=", value, only)

    def judged(self, rows: Sequence["RowSummary"]) -> tuple[bool, list[str]]:
        """Whether every row that it binds clears it, and why: each miss, or the nearest to one."""
        rows, ends = self._under_threat(self._bound(rows)), []
        misses = [
            f"{row.title}: no test sample is of the class {listed(row.absent_classes)}."
            for row in rows
            if self.only.get("class") == "*" and row.absent_classes
        ]
        for row in (part for each in rows for part in self._parts(each)):
            if self.key not in (figures := row.flat()):
                raise unknown("figure to require", self.key, figures)
            side, figure = "low" if self.at_least else "high", figures[self.key]
            end = figure[side] if isinstance(figure, Mapping) else figure
            said = f"{row.title}: {self.key} may be as {side} as {end:.4g}"
            ends.append((end if self.at_least else -end, f"{said}."))
            if not row.trusted:
                misses.append(f"{row.title}: the evaluation isn't trusted, so it clears no bound.")
            elif row.harmful and self.who is None:
                misses.append(
                    f"{row.title}: it is significantly worse than none, so a bound must name it."
                )
            elif not (end >= self.value if self.at_least else end <= self.value):
                misses.append(f"{said}, past {self.value:g}.")
        return not misses, misses or [min(ends)[1]]

    def _under_threat(self, rows: Sequence["RowSummary"]) -> Sequence["RowSummary"]:
        if (name := self.only.get("threat")) is None:
            return rows
        if named := [row for row in rows if row.threat[0] == name]:
            return named
        raise unknown("threat", name, dict.fromkeys(row.threat[0] for row in rows if row.threat[0]))

    def _parts(self, row: "RowSummary") -> Sequence["RowSummary"]:
        """The row itself, or the classes of it that are bound. A name goes before a number."""
        if (name := self.only.get("class")) is None:
            return [row]
        for key in ("class", "label"):
            if named := [each for each in row.classes if name in ("*", str(each[key]))]:
                return [
                    replace(row, figures=each, context=[*row.context, f"class {each['class']}"])
                    for each in named
                ]
        raise unknown("class of the test samples", name, (str(c["class"]) for c in row.classes))

    def _bound(self, rows: Sequence["RowSummary"]) -> Sequence["RowSummary"]:
        if self.who is None:
            return [row for row in rows if not row.baseline] or rows
        if named := [row for row in rows if row.name == self.who]:
            return named
        raise unknown("row to require it of", self.who, dict.fromkeys(row.name for row in rows))
