"""A result's figures for each class or group, and what a verdict says of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from selfhealing.harness.core.stats import CONFIDENCE, Share, holm
from selfhealing.harness.runs.pages.parts import listed

PARTS = ("class", "group")
Part = Mapping[str, Any]
"""One class or group, as results.json has it: its name, its intervals and its paired test."""


def adjusted(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """`parts`, with each paired test adjusted for their number."""
    tested = [part for part in parts if "p_value" in part]
    for part, p_value in zip(tested, holm([each["p_value"] for each in tested]), strict=True):
        worse = p_value < 1 - CONFIDENCE and part["lost"] > part["gained"]
        part |= {"p_adjusted": p_value, "worse": worse}
    return parts


def as_frame(parts: Sequence[Part], kind: str) -> pd.DataFrame:
    """A row for each part. An interval becomes columns such as `robust` and `robust_low`."""

    def cells(part: Part) -> dict[str, Any]:
        found = {kind: part[kind], "n": part["robust"]["n"]}
        for key, each in part.items():
            if isinstance(each, Mapping):
                found |= {
                    key: each["value"],
                    f"{key}_low": each["low"],
                    f"{key}_high": each["high"],
                }
            else:
                found[key] = each
        return found

    return pd.DataFrame(map(cells, parts)).set_index(kind)


def lowest_first(parts: Sequence[Part]) -> list[Part]:
    """By `robust`. Of equals, the surer comes first, and then the less accurate."""
    return sorted(
        parts,
        key=lambda p: (
            p["robust"]["value"],
            p["robust"]["high"],
            p.get("clean", p["robust"])["value"],
        ),
    )


def weak_spots(parts: Sequence[Part], kind: str) -> list[str]:
    """Sentences that name the worst part, and those that became significantly worse."""
    found, ranked = [], lowest_first(parts)
    if len(parts) > 1 and (low := ranked[0]["robust"])["value"] < ranked[-1]["robust"]["value"]:
        equals = sum(part["robust"]["value"] == low["value"] for part in parts) - 1
        tied = f", tied with {equals} more" if equals else ""
        found.append(
            f"The worst {kind} is {ranked[0][kind]}: {Share(**low)} of {low['n']:,}{tied}."
        )
    if worse := [part[kind] for part in ranked if part.get("worse")]:
        found.append(
            f"Significantly worse, allowing for {len(parts)} comparisons: {kind} {listed(worse)}."
        )
    return found
