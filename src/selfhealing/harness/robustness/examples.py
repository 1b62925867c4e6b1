"""The example images of a run's report."""

import pandas as pd
import torch
from torch import Tensor, nn

from selfhealing.api.control import INPUT
from selfhealing.api.data import Samples
from selfhealing.api.scores import placement
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.healing.healed import Healed

_EXAMPLES = 8


def examples(model: nn.Module, test: Samples, result: Result) -> dict[str, Tensor]:
    """Pick a few failures across the classes: clean, attacked and, if healed, after control."""
    if not (result.threat and result.criterion.decisive and _holds_pictures(test)):
        return {}
    if not len(rows := failures(result.samples, _EXAMPLES)):
        return {}
    clean, labels = test.take(rows)
    attacked = result.worst.take(rows)[0]
    answers = torch.tensor(result.samples["adversarial_prediction"].to_numpy())
    pictures = {
        "clean": clean,
        "labels": labels,
        "attacked": attacked,
        "attacked prediction": answers[rows],
    }
    if isinstance(model, Healed) and model.sites[0].name == INPUT:
        with frozen(model, 0):
            attacked = attacked.to(placement(model)[0])
            pictures["attacked healed"] = model.sites[0].tensor(model.states(attacked)[0], attacked)
    return pictures


def _holds_pictures(samples: Samples) -> bool:
    first = samples.take(slice(1))[0]
    if not isinstance(first, Tensor):
        return False
    return first.ndim == 3 or (first.ndim == 4 and first.shape[1] in (1, 3))


def failures(table: pd.DataFrame, count: int) -> Tensor:
    """Return rows that were right and became wrong, one of each class before a second of any."""
    broken = (table["prediction"] == table["label"]) & (table["robust"] < 1)
    broken &= table["adversarial_prediction"] != table["label"]
    mixed = table.loc[broken, ["label"]].sample(frac=1, random_state=0)
    ranked = mixed.assign(turn=mixed.groupby("label").cumcount()).sort_values("turn", kind="stable")
    return torch.tensor(ranked.head(count).sort_values("label").index.to_numpy())
