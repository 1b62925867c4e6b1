"""Clean accuracy near chance, which nearly always means that the model is used wrongly."""

from collections.abc import Iterator

import pandas as pd

from selfhealing.api.modality import Finding
from selfhealing.harness.inputs.labels import NEAR_CHANCE

_FEWEST = 10
_CAUSES = (
    "The usual causes are a missing or wrong `mean` and `std`, inputs in another range or channel "
    "order, classes that are numbered in another order (see `labels`), weights that weren't "
    "loaded, and scores read from the wrong output (see `scores` and `probabilities`)."
)


def near_chance(table: pd.DataFrame) -> Iterator[Finding]:
    if len(table) < _FEWEST:
        return
    accuracy, classes = table["clean"].mean(), table["label"].nunique()
    constant = classes > 1 and table["prediction"].nunique() == 1
    if constant or accuracy <= 1 / max(classes, 2) + NEAR_CHANCE:
        why = "the model gives one answer to everything" if constant else "that is near chance"
        yield Finding("near-chance", f"Clean accuracy is {accuracy:.1%}, and {why}. {_CAUSES}")
