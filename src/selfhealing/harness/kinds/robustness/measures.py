"""What a run measures beside accuracy: overhead, error by layer, and example images."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from selfhealing.api.data import Samples
from selfhealing.api.scores import placement
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.core.stats import time_ratio
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.loop import INPUT
from selfhealing.harness.inputs.batches import batch_size_for, batches
from selfhealing.harness.inputs.scorer import Scorer

_EXAMPLES = 8


def first_batch(samples: Samples, model: nn.Module) -> Tensor:
    size = batch_size_for(samples.take(slice(1))[0])
    return next(batches(samples, model, size))[0]


def overhead(healed: Healed, inputs: Tensor) -> float:
    """The healed forward pass's time over the plain one's."""
    batch = inputs[: batch_size_for(inputs)].to(placement(healed)[0])
    with frozen(healed, 0):
        controlled, plain = Scorer.probe(healed, batch), Scorer.probe(healed.model, batch)
        # Copying to the CPU waits for the device.
        return time_ratio(lambda: controlled(batch).cpu(), lambda: plain(batch).cpu(), seconds=1.5)


def error_by_layer(healed: Healed, inputs: Samples, result: Result) -> dict[str, Any]:
    """Per site, the mean ‖attacked state − clean state‖ over the clean state's norm.

    Each system is compared with its own clean trajectory.
    """
    assert result.baseline is not None

    def errors(attacked: Samples, controlled: bool) -> list[float]:
        clean, moved = (
            healed.states(first_batch(x, healed), controlled) for x in (inputs, attacked)
        )
        return [
            float(((b - a).norm(dim=(1, 2)) / a.norm(dim=(1, 2)).clamp(min=1e-12)).nanmean())
            for a, b in zip(clean, moved, strict=True)
        ]

    with frozen(healed, 0):
        return {
            "sites": [site.name for site in healed.sites],
            "uncontrolled": errors(result.baseline.worst, controlled=False),
            "oblivious": errors(result.baseline.worst, controlled=True),
            "adaptive": errors(result.worst, controlled=True),
        }


def reconstruction(healed: Healed, inputs: Samples, result: Result) -> float:
    """The mean distance from an obliviously attacked input's first state, once it is projected on
    its embedding, to the clean input's own: the reconstruction loss of Figure 3.6."""
    assert result.baseline is not None
    with frozen(healed, 0):
        clean, attacked = (
            healed.states(first_batch(x, healed), controlled=False)[0]
            for x in (inputs, result.baseline.worst)
        )
        return float((healed.law.projections[0](attacked) - clean).norm(dim=(1, 2)).nanmean())


def examples(model: nn.Module, inputs: Samples, result: Result) -> dict[str, Tensor]:
    """A few images across the classes: clean, attacked and, if it is healed, after control."""
    shape = inputs.take(slice(1))[0].shape[1:]
    if not (len(shape) == 2 or (len(shape) == 3 and shape[0] in (1, 3))):
        return {}
    rows = _across_classes(result.samples)
    found = dict(zip(("clean", "labels"), inputs.take(rows), strict=True))
    if not isinstance(model, Healed):
        answers = torch.tensor(result.samples["adversarial_prediction"].to_numpy())[rows]
        return {**found, "attacked": result.worst.take(rows)[0], "attacked prediction": answers}
    assert result.baseline is not None
    with frozen(model, 0):
        plain = Scorer.probe(model.model, first_batch(inputs, model))
        defended = Scorer.probe(model, first_batch(inputs, model))
        for name, source in (("oblivious", result.baseline), ("adaptive", result)):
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
