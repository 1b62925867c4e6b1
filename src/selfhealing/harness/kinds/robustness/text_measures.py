"""What a run on texts measures beside accuracy: overhead, error by layer, and examples."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.reader import Reader, Text
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.core.stats import time_ratio
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.healing.healed import Healed

_TIMED, _TRACED, _EXAMPLES = 16, 48, 5


def overhead(reader: Reader, healed: Healed, texts: Sequence[Text]) -> float:
    """The healed forward pass's time over the plain one's."""
    rows = reader.encode(texts[:_TIMED])
    with frozen(healed, 0):
        return time_ratio(
            lambda: replace(reader, model=healed).scores(rows),
            lambda: replace(reader, model=healed.model).scores(rows),
            seconds=8,
        )


def error_by_layer(
    reader: Reader, healed: Healed, texts: Sequence[Text], result: Result
) -> dict[str, Any]:
    """Per site, the mean ‖attacked state − clean state‖ over the clean state's norm.

    An attack changes the number of tokens, so each text's state is its mean over them.
    `predicted` is Theorem 4.2.1: the part of the first error that lies off the subspace shrinks
    by αₜ at each site, and the rest stays.
    """
    assert result.baseline is not None

    def pooled(some: Sequence[Text], controlled: bool) -> list[Tensor]:
        rows = reader.encode(some[:_TRACED])
        groups = list(reader.batches(rows, padded=False))
        traced = [healed.states(reader.collate([rows[r] for r in g]), controlled) for g in groups]
        back = torch.tensor([row for group in groups for row in group]).argsort()
        return [torch.cat([s.mean(1) for s in site])[back] for site in zip(*traced, strict=True)]

    def relative(errors: Sequence[Tensor], clean: Sequence[Tensor]) -> list[float]:
        pairs = zip(errors, clean, strict=True)
        return [float((a / b.norm(dim=1).clamp(min=1e-12)).nanmean()) for a, b in pairs]

    def measured(moved: Sequence[Tensor], clean: Sequence[Tensor]) -> list[float]:
        return relative([(b - a).norm(dim=1) for a, b in zip(clean, moved, strict=True)], clean)

    with frozen(healed, 0):
        plain, moved = pooled(texts, False), pooled(result.baseline.worst.take()[0], False)
        clean = pooled(texts, True)
        found = {
            "sites": [site.name for site in healed.sites],
            "uncontrolled": measured(moved, plain),
            "oblivious": measured(pooled(result.baseline.worst.take()[0], True), clean),
            "adaptive": measured(pooled(result.worst.take()[0], True), clean),
        }
        basis, gains = (
            getattr(healed.law.projections[0], "basis", None),
            getattr(healed.law, "gains", None),
        )
        if basis is not None and gains is not None:
            error = moved[0] - plain[0]
            inside = (error @ basis).square().sum(1)
            outside = (error.square().sum(1) - inside).clamp(min=0)
            left = accumulate((1 - float(gain) for gain in gains), mul)
            errors = [(inside + share**2 * outside).sqrt() for share in left]
            found["predicted"] = relative(errors, [plain[0]] * len(errors))
    return found


def examples(result: Result, names: Sequence[str]) -> list[dict[str, Any]]:
    """The first few texts that an attack broke."""
    table = result.samples
    return [
        {
            "text": row["text"],
            "adversarial": row["adversarial"],
            "label": names[row["label"]],
            "answer": names[row["adversarial_prediction"]],
        }
        for row in table[table["broken_by"] != ""].head(_EXAMPLES).to_dict("records")
    ]
