"""`--require`: a bound that a run's results must clear with their whole interval."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from selfhealing.api.errors import InputError, unknown

_FORM = re.compile(r"\s*(?:(.+):)?\s*([\w.]+)\s*(>=|<=)\s*(-?\d*\.?\d+)\s*(%?)\s*")
_NAMES = ("defence", "policy", "trainer")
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

    def misses(self, rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
        """A sentence for each row that it binds and that doesn't clear it."""
        for row in self._bound(rows):
            figures = dict(_figures(row))
            if self.key not in figures:
                raise unknown("figure to require", self.key, figures)
            end = figures[self.key][not self.at_least]
            title = " ".join([_name(row), *map(str, _context(row))])
            if not row.get("attack", row).get("trusted", True):
                yield f"{title}: the evaluation isn't trusted, so it clears no bound"
            elif not (end >= self.value if self.at_least else end <= self.value):
                side = "low" if self.at_least else "high"
                yield f"{title}: {self.key} may be as {side} as {end:.4g}, past {self.value:g}"

    def _bound(self, rows: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        if self.who is None:  # baselines are there for comparison
            return [r for r in rows if _name(r) != "none" and not _on_a_curve(r)] or rows
        if named := [row for row in rows if _name(row) == self.who]:
            return named
        raise unknown("row to require it of", self.who, dict.fromkeys(map(_name, rows)))


def _name(row: Mapping[str, Any]) -> str:
    return next(str(row[key]) for key in _NAMES if key in row)


def _on_a_curve(row: Mapping[str, Any]) -> bool:
    return "trainer" in row and bool(row["curve"])


def _context(row: Mapping[str, Any]) -> list[Any]:
    threat = row.get("threat", {})
    named = [threat["label"]] if "label" in threat else threat.values()
    return [*(row[key] for key in ("setting", "dynamics", "data") if row.get(key)), *named]


def _figures(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, tuple[float, float]]]:
    for key, value in row.items():
        if isinstance(value, Mapping) and {"low", "high"} <= value.keys():
            yield prefix + key, (value["low"], value["high"])
        elif isinstance(value, Mapping):
            yield from _figures(value, "" if key == "attack" else f"{prefix}{key}.")
        elif isinstance(value, int | float):
            yield prefix + key, (value, value)
