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
from selfhealing.api.labels import check_labels
from selfhealing.api.threat import CorruptedSet, Precomputed
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.worst import worst_case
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
    example, sets = test.take(slice(1))[0], list(threat.sets(test, seed))
    if example.max() > 1 or example.min() < 0:
        raise InputError("corrupted pictures run from 0 to 1, and so must the test data")
    class_numbers = {
        classes: torch.tensor(output_columns(classes, names or None, outputs, False)[0])
        for classes in {copy.classes for copy in sets if copy.classes}
    }
    # Reading a picture may mean corrupting it, so only each corruption's first set is looked at.
    needs_resizing: dict[str, bool] = {}
    checked = []
    for copy in sets:
        if copy.corruption not in needs_resizing:
            needs_resizing[copy.corruption] = _needs_resizing(copy, model, example.shape[1:])
        samples = copy.samples
        if needs_resizing[copy.corruption]:
            samples = with_geometry(samples, model)
        if copy.classes:
            samples = replace(samples, labels=class_numbers[copy.classes][samples.labels])
        check_labels(samples.labels, outputs, f"the labels of {copy.corruption}")
        checked.append(replace(copy, samples=samples))
    return checked


def _needs_resizing(copy: CorruptedSet, model: nn.Module, wanted: torch.Size) -> bool:
    """Say whether the pictures need the model's resizing. Refuse them if that doesn't suffice."""
    shape = copy.samples.take(slice(1))[0].shape[1:]
    if shape == wanted:
        return False
    if with_geometry(copy.samples, model).take(slice(1))[0].shape[1:] != wanted:
        raise InputError(
            f"{copy.corruption} holds images of shape {tuple(shape)}, and the test data "
            f"{tuple(wanted)}"
        )
    return True


def mean_over_sets(
    sets: Sequence[CorruptedSet],
    ids: Tensor,
    made_from_test: bool,
    ordinary: Result,
    results: Sequence[Result],
) -> Result:
    """Join the `results` on each of `sets` and the `ordinary` one on the test samples.

    An image's `robust` is its share of right answers, so the interval allows for copies of one
    image going together. Its worst input is the copy on which the model does worst.
    """
    counted = [result for copy, result in zip(sets, results, strict=True) if copy.counted]
    worst = worst_case(counted, ordinary.threat)
    rates = np.mean([result.samples["clean"].to_numpy(float) for result in counted], axis=0)
    table = worst.samples[["label", "adversarial_prediction", "margin"]].assign(
        robust=rates, oblivious=rates, worst_case=rates == 1
    )
    if made_from_test:
        table = table.join(ordinary.samples.filter(["prediction", "clean", "class"]))
    else:
        table = table.join(worst.samples.filter(["class"]))
    table.insert(0, "id", ids.numpy())
    cells = [
        {"corruption": copy.corruption, "severity": copy.severity, "counted": copy.counted}
        | asdict(result.clean)
        for copy, result in zip(sets, results, strict=True)
    ]
    return replace(
        worst, samples=table, diagnostics=ordinary.diagnostics, ordinary=ordinary.clean, sets=cells
    )
