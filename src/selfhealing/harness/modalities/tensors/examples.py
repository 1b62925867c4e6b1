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
from selfhealing.harness.inputs.scorer import Scorer

_EXAMPLES = 8


def examples(model: nn.Module, inputs: Samples, result: Result) -> dict[str, Tensor]:
    """A few images across the classes: clean, attacked and, if it is healed, after control."""
    shape = inputs.take(slice(1))[0].shape[1:]
    if not (len(shape) == 2 or (len(shape) == 3 and shape[0] in (1, 3))):
        return {}
    rows = _across_classes(result.samples.assign(clean=True) if result.sets else result.samples)
    found = dict(zip(("clean", "labels"), inputs.take(rows), strict=True))
    if not isinstance(model, Healed):
        answers = torch.tensor(result.samples["adversarial_prediction"].to_numpy())[rows]
        return {**found, "attacked": result.worst.take(rows)[0], "attacked prediction": answers}
    assert result.baseline is not None
    with frozen(model, 0):
        plain = Scorer.probe(model.model, found["clean"].to(placement(model)[0]))
        defended = Scorer.probe(model, found["clean"].to(placement(model)[0]))
        both = {"oblivious": result.baseline, "adaptive": result}
        for name, source in ({"corrupted": result.baseline} if result.corrupted else both).items():
            attacked = found[name] = source.worst.take(rows)[0].to(placement(model)[0])
            found[f"{name} prediction"] = plain(attacked).argmax(1)
            found[f"{name} healed prediction"] = defended(attacked).argmax(1)
            if model.sites[0].name == INPUT:
                found[f"{name} healed"] = model.sites[0].tensor(model.states(attacked)[0], attacked)
    return found


def _across_classes(table: pd.DataFrame) -> Tensor:
    """Rows that were classified correctly, one of each class before a second of any."""
    mixed = table[["label", "clean"]].sample(frac=1, random_state=0)
    mixed["turn"] = mixed.groupby(["label", "clean"]).cumcount()
    ranked = mixed.sort_values(["clean", "turn"], ascending=[False, True])
    return torch.tensor(ranked.head(_EXAMPLES).sort_values("label").index)
