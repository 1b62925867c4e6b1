"""Checks on defences."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.registry.defences import defended
from selfhealing.api.scores import class_scores
from selfhealing.harness.core.guard import frozen, restored
from selfhealing.testing import toys


def check_defence(defence: Any) -> Iterator[str]:
    data, model = toys.pictures(), nn.Sequential(nn.BatchNorm2d(1), toys.network()).eval()
    inputs = data.test.take()[0]

    def scores(module: nn.Module) -> list[Tensor]:
        """Of three calls, as in one shard of an evaluation."""
        with frozen(module, 0), restored(module):
            return [class_scores(module(inputs.clone())) for _ in range(3)]

    first = scores(module := defended(defence, model, data, 0))
    if first[0].shape != model(inputs).shape or first[0].isnan().any():
        yield "Its module must give the model's scores: one for each sample and class, and no NaN."
    elif not all(map(torch.equal, first, scores(module))):
        yield "Its module keeps state that can't be put back: hold all that changes in buffers."
    elif not toys.repeats(lambda: scores(defended(defence, model, data, 0))):
        yield toys.UNSEEDED
