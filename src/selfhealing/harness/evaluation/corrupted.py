"""Accuracy on corrupted copies of a test set, as CIFAR-10-C defines it.

It is plain accuracy: a copy counts whether or not the model is right on the original.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.threat import CorruptedSet, Precomputed
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.worst import worst_case
from selfhealing.harness.inputs.batches import check_labels
from selfhealing.harness.inputs.labels import output_columns
from selfhealing.harness.inputs.published import with_geometry


def sets_for(
    model: nn.Module, threat: Any, test: Samples, seed: int, names: Sequence[str], outputs: int
) -> list[CorruptedSet]:
    """Return the threat's checked sets, with the model's own size of picture and class numbers.

    `names` are those of the model's `outputs`, if they are known.
    """
    if not isinstance(threat, Precomputed):
        raise InputError("corrupted sets are scored alone: they take no target, and join no union")
    wanted, sets = test.take(slice(1))[0], list(threat.sets(test, seed))
    if wanted.max() > 1 or wanted.min() < 0:
        raise InputError("corrupted pictures run from 0 to 1, and so must the test data")
    numbers = {
        classes: torch.tensor(output_columns(classes, names or None, outputs, False)[0])
        for classes in {each.classes for each in sets if each.classes}
    }
    shapes: dict[str, torch.Size] = {}
    for place, each in enumerate(sets):
        samples, is_first = each.samples, each.corruption not in shapes
        if is_first:
            shapes[each.corruption] = samples.take(slice(1))[0].shape[1:]
        if (shape := shapes[each.corruption]) != wanted.shape[1:]:
            samples = with_geometry(samples, model)
            if is_first and samples.take(slice(1))[0].shape[1:] != wanted.shape[1:]:
                raise InputError(
                    f"{each.corruption} holds images of shape {tuple(shape)}, and the test data "
                    f"{tuple(wanted.shape[1:])}"
                )
        if each.classes:
            samples = replace(samples, labels=numbers[each.classes][samples.labels])
        check_labels(samples.labels, outputs, f"the labels of {each.corruption}")
        sets[place] = replace(each, samples=samples)
    return sets


def mean_over_sets(
    sets: Sequence[CorruptedSet], ids: Tensor, own: bool, ordinary: Result, *results: Result
) -> Result:
    """An image's `robust` is its share of right answers, so the interval allows for copies of one
    image going together. Its worst input is the copy on which the model does worst.

    `own` says that the copies are made from the `ordinary` samples themselves.
    """
    counted = [result for each, result in zip(sets, results, strict=True) if each.counted]
    worst = worst_case(counted, ordinary.threat)
    rates = np.mean([each.samples["clean"].to_numpy(float) for each in counted], axis=0)
    table = worst.samples[["label", "adversarial_prediction", "margin"]].assign(
        robust=rates, oblivious=rates, worst_case=rates == 1
    )
    if own:
        table = table.join(ordinary.samples.filter(["prediction", "clean", "class"]))
    else:
        table = table.join(worst.samples.filter(["class"]))
    table.insert(0, "id", ids.numpy())
    cells = [
        {"corruption": each.corruption, "severity": each.severity, "counted": each.counted}
        | asdict(result.clean)
        for each, result in zip(sets, results, strict=True)
    ]
    return replace(
        worst, samples=table, diagnostics=ordinary.diagnostics, ordinary=ordinary.clean, sets=cells
    )
