"""Trying every system on the texts that fooled any other.

An attack on texts is a short random search. Without this, a defence would face two searches (the
undefended model's and its own) and the undefended model one, and the verdict would be unfair.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from selfhealing.api.reader import Reader, Text
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.guard import frozen
from selfhealing.harness.storage import Record, Store
from selfhealing.harness.text.judge import outcome


def pooled(systems: Sequence[tuple[Reader, Store]], results: Sequence[Result]) -> list[Result]:
    """`results`, the undefended model's first, less the survivors that another's text breaks."""
    fooling = [
        {row: each.adversarial[row] for row in each.samples.index[each.samples["broken_by"] != ""]}
        for each in results
    ]
    baseline, *defended = (
        _exposed(*system, result, fooling) for system, result in zip(systems, results, strict=True)
    )
    return [baseline, *(replace(each, baseline=baseline) for each in defended)]


def _exposed(
    reader: Reader, store: Store, result: Result, fooling: Sequence[dict[int, Text]]
) -> Result:
    table, worst = result.samples.copy(), list(result.adversarial)
    trials = sorted({pair for each in fooling for pair in each.items() if table["robust"][pair[0]]})
    if not trials:
        return result
    texts = [text for _, text in trials]
    labels = torch.tensor([table["label"][row] for row, _ in trials])

    def judged() -> Record:
        with frozen(reader.model, 0):
            found = outcome(reader, texts, labels)
        return Record(dict(zip(("right", "margin", "answer"), found, strict=True)))

    found = store.fetch(judged, "pooled", texts, labels).tensors
    for at in (~found["right"]).nonzero()[:, 0].tolist():
        row, worst[trials[at][0]] = trials[at]
        table.loc[row, ["robust", "broken_by"]] = False, "transfer"
        table.at[row, "adversarial"] = worst[row] if len(worst[row]) > 1 else worst[row][0]
        table.at[row, "adversarial_prediction"] = int(found["answer"][at])
        table.at[row, "margin"] = float(found["margin"][at])
    return replace(result, samples=table, adversarial=worst)
