"""The example images of a run's report."""

import pandas as pd
import torch
from torch import Tensor, nn

from selfhealing.api.data import Samples
from selfhealing.api.scores import placement
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.rollout import INPUT

_EXAMPLES = 8


def examples(model: nn.Module, inputs: Samples, result: Result) -> dict[str, Tensor]:
    """A few failures across the classes: clean, attacked and, if it is healed, after control."""
    shape, rows = inputs.take(slice(1))[0].shape[1:], _failures(result.samples)
    if not len(rows) or not (len(shape) == 2 or (len(shape) == 3 and shape[0] in (1, 3))):
        return {}
    found = dict(zip(("clean", "labels"), inputs.take(rows), strict=True))
    found["attacked"] = result.worst.take(rows)[0]
    answers = torch.tensor(result.samples["adversarial_prediction"].to_numpy())
    found["attacked prediction"] = answers[rows]
    if isinstance(model, Healed) and model.sites[0].name == INPUT:
        with frozen(model, 0):
            attacked = found["attacked"].to(placement(model)[0])
            found["attacked healed"] = model.sites[0].tensor(model.states(attacked)[0], attacked)
    return found


def _failures(table: pd.DataFrame) -> Tensor:
    """Rows that were right and became wrong, one of each class before a second of any."""
    broken = (table["prediction"] == table["label"]) & (table["robust"] < 1)
    broken &= table["adversarial_prediction"] != table["label"]
    mixed = table.loc[broken, ["label"]].sample(frac=1, random_state=0)
    ranked = mixed.assign(turn=mixed.groupby("label").cumcount()).sort_values("turn", kind="stable")
    return torch.tensor(ranked.head(_EXAMPLES).sort_values("label").index.to_numpy())
