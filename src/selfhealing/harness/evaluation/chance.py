"""Findings from the finished table: accuracy near chance, and samples that a solver left open."""

from collections.abc import Iterator

import pandas as pd

from selfhealing.api.modality import Finding
from selfhealing.harness.inputs.labels import NEAR_CHANCE

AT_CHANCE = "near-chance"
_FEWEST = 10
"""With fewer samples than this, an accuracy near chance says little."""
_MOST_NAMED = 20
_CAUSES = (
    "The usual causes are a missing or wrong `mean` and `std`, inputs in another range or channel "
    "order, classes that are numbered in another order (see `labels`), weights that weren't "
    "loaded, and scores read from the wrong output (see `scores` and `probabilities`)."
)


def near_chance(table: pd.DataFrame) -> Iterator[Finding]:
    """Yield a finding if the model does no better than guessing on clean inputs."""
    if len(table) < _FEWEST:
        return
    accuracy, classes = table["clean"].mean(), table["label"].nunique()
    constant = classes > 1 and table["prediction"].nunique() == 1
    if constant or accuracy <= 1 / max(classes, 2) + NEAR_CHANCE:
        why = "the model gives one answer to everything" if constant else "that is near chance"
        yield Finding(AT_CHANCE, f"Clean accuracy is {accuracy:.1%}, and {why}. {_CAUSES}")


def undecided(table: pd.DataFrame) -> Iterator[Finding]:
    """Yield a finding if a solver left samples open. It is untrusted if over 1% lack a proof."""
    if "undecided" not in table or not (rows := table.index[table["undecided"]].tolist()):
        return
    named = ", ".join(map(str, rows[:_MOST_NAMED]))
    if len(rows) > _MOST_NAMED:
        named += " and others"
    unproven = int((table["robust"] & ~table["certified"]).sum())
    consequence = "which count as robust but not as certified"
    if "robust_error" in table:
        consequence = "whose worst error is that of a search, and may be larger"
        if unproven:
            consequence += f", so that {unproven} count as robust but not as certified"
    yield Finding(
        "undecided-samples",
        f"The solver left {len(rows)} samples undecided, {consequence}: rows {named}. The column "
        "`undecided` marks them.",
        trusted=unproven <= len(table) // 100,
    )
