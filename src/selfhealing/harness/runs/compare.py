"""Two runs, figure by figure: paired tests from their stored samples, where they have those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch

from selfhealing.api.errors import InputError
from selfhealing.harness.core.stats import (
    CONFIDENCE,
    Comparison,
    Interval,
    holm,
    p_text,
    unpaired,
)
from selfhealing.harness.core.wording import listed
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.pages.parts import Table
from selfhealing.harness.runs.pairing import Row, check_same_data, paired_rows, same_setting


@dataclass(frozen=True)
class Change:
    """One figure of one row, from the first run to the second."""

    row: str
    figure: str
    before: float
    after: float
    n: int
    sign: int
    """1 if it became better, and -1 if worse."""
    p_value: float
    trusted: bool
    """Whether both evaluations are."""
    test: Comparison | None = None
    """On the samples that both runs have."""
    of_class: str | None = None
    p_adjusted: float = 1.0
    """By Holm's method, among the overall figures or among those of classes."""

    @property
    def significant(self) -> bool:
        return self.p_adjusted < 1 - CONFIDENCE

    def shown(self, value: float) -> str:
        return f"{value:.1%}" if self.test else f"{value:.4g}"

    def __str__(self) -> str:
        what = self.figure + (f" in the class {self.of_class}" if self.of_class else "")
        return (
            f"{self.row}: {what} went from {self.shown(self.before)} to {self.shown(self.after)} "
            f"(n = {self.n:,}; adjusted {p_text(self.p_adjusted)})."
        )


def compare(first: StoredRun, second: StoredRun, subsets: bool) -> tuple[list[Change], list[str]]:
    """The changes, and sentences on what they leave out.

    With `subsets`, the runs may have drawn different samples from one data set, and are compared
    on those that they share.
    """
    pairs, notes = paired_rows(first, second)
    source, found = same_setting(first, second, "data"), list[Change]()
    for old, new in pairs:
        check_same_data(old.samples, new.samples, source, subsets)
        found += _changes(old, new)
    if not found:
        raise InputError(f"runs of the kind {first.results['kind']} have no figure to test")
    if not all(same_setting(first, second, key) for key in ("attacks", "effort")):
        notes.append("The runs' attacks or effort differ, and a weaker attack hides a fall.")
    families = ([each for each in found if (each.of_class is None) == w] for w in (True, False))
    return [
        replace(each, p_adjusted=p_value)
        for family in families
        for each, p_value in zip(family, holm([each.p_value for each in family]), strict=True)
    ], notes


def _changes(old: Row, new: Row) -> Iterator[Change]:
    title, trusted = new.summary.title, old.summary.trusted and new.summary.trusted
    title = title if title == old.summary.title else f"{old.summary.title} → {title}"
    figures = old.summary.flat(), new.summary.flat()
    for key, better in new.summary.compared.items():
        if not all(key in each for each in figures):
            continue
        before, after = (Interval(**each[key]) for each in figures)
        tables = old.outcomes(key), new.outcomes(key)
        if tables[0] is None or tables[1] is None:
            sign = better * ((after.value > before.value) - (after.value < before.value))
            p_value = unpaired(before, after)
            yield Change(title, key, before.value, after.value, after.n, sign, p_value, trusted)
            continue
        yield Change(title, key, *_paired(tables[0][key], tables[1][key], trusted))
        by = "class" if all("class" in each for each in tables if each is not None) else "label"
        if new.summary.classes:
            earlier = dict(iter(tables[0].groupby(by)[key]))
            for name, rows in tables[1].groupby(by)[key]:
                if name in earlier:
                    yield Change(title, key, *_paired(earlier[name], rows, trusted), str(name))


def _paired(
    before: "pd.Series[Any]", after: "pd.Series[Any]", trusted: bool
) -> tuple[float, float, int, int, float, bool, Comparison]:
    shared = before.index.intersection(after.index)
    test = Comparison.of(*(torch.tensor(each[shared].to_numpy(float)) for each in (before, after)))
    sign = (test.gained > test.lost) - (test.gained < test.lost)
    means = float(before[shared].mean()), float(after[shared].mean())
    return *means, len(shared), sign, test.p_value, trusted, test


def comparison_table(first: StoredRun, second: StoredRun) -> Table:
    """The paired test of the second run against the first, or the reason why there is none."""
    try:
        found, notes = compare(first, second, subsets=False)
    except InputError as error:
        return Table([], [], verdicts=[f"The paired test is refused: {error}."])
    verdicts = []
    for sign, word in ((-1, "worse"), (1, "better")):
        moved = [each for each in found if each.significant and each.sign == sign and each.trusted]
        verdicts += [f"{second.name} is significantly {word} than {first.name}."] * bool(moved)
        verdicts += most_telling(moved)
    if doubted := list(dict.fromkeys(each.row for each in found if not each.trusted)):
        verdicts.append(f"No verdict on {listed(doubted)}: an evaluation isn't trusted.")
    columns = ["", "figure", first.name, second.name, "gained", "lost", "p", "adjusted p"]
    rows = [
        [
            each.row,
            each.figure + (f", class {each.of_class}" if each.of_class else ""),
            *map(each.shown, (each.before, each.after)),
            *(map(str, (each.test.gained, each.test.lost)) if each.test else ("", "")),
            *(f"{p_value:.3g}" for p_value in (each.p_value, each.p_adjusted)),
        ]
        for each in found
        if each.of_class is None or each.significant
    ]
    how = "The test is McNemar's exact one, or Welch's without counts. Holm's method adjusts it."
    same = f"No figure differs significantly between {first.name} and {second.name}."
    return Table(columns, rows, [how, *notes], verdicts=verdicts or [same])


def most_telling(changes: Sequence[Change], most: int = 4) -> list[str]:
    """Sentences for the first few: overall figures before those of classes, the surest first."""
    ranked = sorted(changes, key=lambda each: (each.of_class is not None, each.p_value))
    rest = [f"The same holds for {len(ranked) - most} more figures."] * (len(ranked) > most)
    return [*map(str, ranked[:most]), *rest]
