"""A result's figures for each class, group or column, and what a verdict says of them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from selfhealing.api.tasks import Classes
from selfhealing.harness.core.stats import CONFIDENCE, Interval, Share, holm
from selfhealing.harness.core.wording import listed
from selfhealing.harness.evaluation.figures import Figures

PARTS = ("class", "group")
Part = Mapping[str, Any]
"""One class or group, as results.json has it: its name, its intervals and its paired test."""
CHANGE = "change in "
"""The start of the columns of `samples` that hold how a table's columns changed."""
_MOST_CATEGORIES = 3
"""The new values that are listed for a categorical column, the commonest first."""


def parts_of(figures: Figures, with_clean: bool) -> dict[str, list[dict[str, Any]]]:
    """Return the figures of each class and of each group, where the samples have those."""
    table, parts = figures.counted, {}

    def figures_of(rows: pd.DataFrame) -> dict[str, Any]:
        return _as_part(figures.on_rows(rows.index), with_clean)

    has_answers = "prediction" in table or "adversarial_prediction" in table
    if has_answers and type(figures.criterion) is Classes:
        parts["class"] = [
            {"class": rows["class"].iloc[0] if "class" in rows else label, "label": label}
            | figures_of(rows)
            for label, rows in table.groupby("label")
        ]
    if "group" in table:
        groups = table.groupby("group", observed=True)
        parts["group"] = [{"group": name} | figures_of(rows) for name, rows in groups]
    for family in parts.values():
        _adjust_p_values(family)
    return parts


def _as_part(figures: Figures, with_clean: bool) -> dict[str, Any]:
    shares = {
        "clean": figures.clean if with_clean else None,
        "oblivious": figures.oblivious,
        "robust": figures.robust,
        "baseline": figures.baseline and figures.baseline.judged,
    }
    if figures.stage == "clean":
        shares["change"] = figures.change
    test = asdict(comparison) if (comparison := figures.comparison) else {}
    return {name: asdict(share) for name, share in shares.items() if share} | test


def _adjust_p_values(parts: list[dict[str, Any]]) -> None:
    """Adjust each paired test for their number, by Holm's method, and mark significant losses."""
    tested = [part for part in parts if "p_value" in part]
    for part, p_value in zip(tested, holm([part["p_value"] for part in tested]), strict=True):
        worse = p_value < 1 - CONFIDENCE and part["lost"] > part["gained"]
        part |= {"p_adjusted": p_value, "worse": worse}


def judged(part: Part) -> Mapping[str, Any]:
    """Return the interval of a part or of a run's row: `robust` or, without a threat, `clean`."""
    interval: Mapping[str, Any] = part["robust"] if "robust" in part else part["clean"]
    return interval


def as_frame(parts: Sequence[Part], kind: str) -> pd.DataFrame:
    """Return a row for each part. An interval becomes columns such as `robust` and `robust_low`."""

    def row_of(part: Part) -> dict[str, Any]:
        row = {kind: part[kind], "n": judged(part)["n"]}
        for key, value in part.items():
            if isinstance(value, Mapping):
                row[key] = value["value"]
                row[f"{key}_low"], row[f"{key}_high"] = value["low"], value["high"]
            else:
                row[key] = value
        return row

    return pd.DataFrame(map(row_of, parts)).set_index(kind)


def worst_first(parts: Sequence[Part], errors: bool = False) -> list[Part]:
    """Sort by the judged figure. Of equals, the surer comes first, and then the less accurate.

    `errors` says that the figures are errors, of which the highest is the worst.
    """

    def rank(part: Part) -> tuple[float, float, float]:
        figure = judged(part)
        return figure["value"], figure["high"], part.get("clean", figure)["value"]

    return sorted(parts, key=rank, reverse=errors)


def weak_spots(parts: Sequence[Part], kind: str, errors: bool = False) -> list[str]:
    """Return sentences that name the worst part, and those that became significantly worse."""
    sentences, ranked = [], worst_first(parts, errors)
    values = [judged(part)["value"] for part in ranked]
    if values and values[0] != values[-1]:
        name, share = ranked[0][kind], (Interval if errors else Share)(**judged(ranked[0]))
        equals = values.count(values[0]) - 1
        tied = f", tied with {equals} more" if equals else ""
        sentences.append(f"The worst {kind} is {name}: {share} of {share.n:,}{tied}.")
    if worse := [part[kind] for part in ranked if part.get("worse")]:
        sentences.append(
            f"Significantly worse, allowing for {len(parts)} comparisons: {kind} {listed(worse)}."
        )
    return sentences


def column_changes(samples: pd.DataFrame) -> list[dict[str, Any]]:
    """Summarise how each of a table's free columns changed in the samples that were broken."""
    names = [name for name in map(str, samples) if name.startswith(CHANGE)]
    if not names:
        return []
    broken = samples[samples["broken_by"] != ""]
    return [_column_change(name.removeprefix(CHANGE), broken[name]) for name in names]


def _column_change(column: str, changes: "pd.Series[Any]") -> dict[str, Any]:
    numeric = pd.api.types.is_numeric_dtype(changes)
    moved = changes[changes != (0 if numeric else "")]
    summary: dict[str, Any] = {"column": column, "changed": len(moved), "of": len(changes)}
    if not numeric:
        summary["to"] = moved.value_counts().head(_MOST_CATEGORIES).to_dict()
    elif len(moved):
        summary |= {key: float(moved.agg(key)) for key in ("min", "median", "max")}
    return summary
