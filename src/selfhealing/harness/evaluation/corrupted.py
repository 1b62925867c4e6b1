"""Accuracy on corrupted copies of a test set, as CIFAR-10-C defines it.

It is plain accuracy: a copy counts whether or not the model is right on the original.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import Tensor

from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.threat import CorruptedSet, Precomputed
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.worst import worst_case
from selfhealing.harness.inputs.batches import check_labels


def from_test(threat: Any) -> bool:
    return bool(getattr(threat, "from_test", False))


def check_sets(threat: Any, test: Samples, classes: int) -> None:
    if not isinstance(threat, Precomputed):
        raise InputError("corrupted sets are scored alone: they take no target, and join no union")
    wanted = test.take(slice(1))[0]
    for each in {each.corruption: each for each in threat.sets(test, 0)}.values():
        check_labels(each.samples.labels, classes, f"the labels of {each.corruption}")
        if (shape := each.samples.take(slice(1))[0].shape[1:]) != wanted.shape[1:]:
            raise InputError(
                f"{each.corruption} holds images of shape {tuple(shape)}, and the test data "
                f"{tuple(wanted.shape[1:])}"
            )
    if wanted.max() > 1 or wanted.min() < 0:
        raise InputError("corrupted pictures run from 0 to 1, and so must the test data")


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
