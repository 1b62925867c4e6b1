"""`--require`: a bound that a run's results must clear with their whole interval."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from selfhealing.api.errors import InputError, unknown

if TYPE_CHECKING:  # which imports torch
    from selfhealing.harness.runs.kinds import RowSummary

_FORM = re.compile(r"\s*(?:(.+):)?\s*([\w.]+)\s*(>=|<=)\s*(-?\d*\.?\d+)\s*(%?)\s*")
_SHARES = ("clean", "oblivious", "robust", "certified", "probabilistic", "accuracy")


@dataclass(frozen=True)
class Bound:
    who: str | None
    key: str
    at_least: bool
    value: float

    @classmethod
    def parse(cls, text: str) -> "Bound":
        if not (found := _FORM.fullmatch(text)):
            raise InputError(f'--require takes a bound such as "robust>=0.6", not {text!r}')
        who, key, relation, number, percent = found.groups()
        value = float(number) / (100 if percent else 1)
        if value > 1 and set(key.lower().split(".")) & set(_SHARES):
            raise InputError(f"{key} runs from 0 to 1: did you mean {number}%?")
        return cls(who and who.strip(), key.lower(), relation == ">=", value)

    def misses(self, rows: Sequence["RowSummary"]) -> Iterator[str]:
        """A sentence for each row that it binds and that doesn't clear it."""
        for row in self._bound(rows):
            figures = dict(_figures(row.figures))
            if self.key not in figures:
                raise unknown("figure to require", self.key, figures)
            end = figures[self.key][not self.at_least]
            title = " ".join(str(part) for part in (row.name, *row.context) if part)
            if not row.trusted:
                yield f"{title}: the evaluation isn't trusted, so it clears no bound"
            elif row.harmful and self.who is None:
                yield f"{title}: it is significantly worse than none, so a bound must name it"
            elif not (end >= self.value if self.at_least else end <= self.value):
                side = "low" if self.at_least else "high"
                yield f"{title}: {self.key} may be as {side} as {end:.4g}, past {self.value:g}"

    def _bound(self, rows: Sequence["RowSummary"]) -> Sequence["RowSummary"]:
        if self.who is None:
            return [row for row in rows if not row.baseline] or rows
        if named := [row for row in rows if row.name == self.who]:
            return named
        raise unknown("row to require it of", self.who, dict.fromkeys(row.name for row in rows))


def _figures(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, tuple[float, float]]]:
    for key, value in row.items():
        if isinstance(value, Mapping) and {"low", "high"} <= value.keys():
            yield prefix + key, (value["low"], value["high"])
        elif isinstance(value, Mapping):
            yield from _figures(value, f"{prefix}{key}.")
        elif isinstance(value, int | float):
            yield prefix + key, (value, value)
