"""Attacking a model that chooses between two ways of answering, as a dead band or a detector does.

The answer jumps where a sample's statistic crosses a threshold, and no gradient shows that jump. An
example may need either side, so each side gets a view that has a cost for leaving it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.models.scorer import Scorer
from selfhealing._internal.torch.intercept import Intercept
from selfhealing.api.attack import Forward
from selfhealing.api.threat import Region
from selfhealing.harness.evaluation.suite.surrogates import COMPARISONS

_MOST_BRANCHES = 2
"""Each adds two attacks on every survivor."""
_CROSSING_COST, _MARGIN = 1.0, 0.05
"""The cost of crossing a threshold by one standard deviation of the statistic, in those of the
scores, and how far before the threshold it starts."""


def sides_of_branches(model: Scorer, region: Region) -> Iterator[tuple[str, Forward]]:
    """Yield a name and a view for each side of the model's first comparisons of whole samples."""
    with torch.enable_grad():
        gaps = _scores_and_gaps(model, region.centre.clone().requires_grad_())[1]
    usable = [(index, gap) for index, gap in enumerate(gaps) if 0 < gap.detach().std() < torch.inf]
    for number, (index, gap) in enumerate(usable[:_MOST_BRANCHES], 1):
        unit = float(gap.detach().std())
        yield f"below threshold {number}", partial(_on_one_side, model, index, unit)
        yield f"above threshold {number}", partial(_on_one_side, model, index, -unit)


def _on_one_side(model: Scorer, index: int, unit: float, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the exact scores, and a cost that grows once the gap has the sign of `unit`."""
    scores, gaps = _scores_and_gaps(model, inputs)
    if index >= len(gaps):  # no gradient was asked for
        return scores, scores.new_zeros(len(scores))
    crossed = (gaps[index][: len(inputs)] / unit + _MARGIN).relu()
    return scores, _CROSSING_COST * scores.detach().flatten(1).std(1) * crossed


def _scores_and_gaps(model: Scorer, inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
    gaps: list[Tensor] = []

    def run(batch: Tensor) -> Any:
        with _SampleComparisons(len(batch), gaps):
            return model.model(batch)

    return model.through(run, inputs), gaps


class _SampleComparisons(Intercept):
    """Notes the difference in each comparison that has one value for each sample."""

    def __init__(self, samples: int, gaps: list[Tensor]) -> None:
        super().__init__()
        self._samples, self._gaps = samples, gaps

    def handle(self, name: str, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        result = run(*args)
        if name in COMPARISONS and len(args) > 1 and result.numel() == self._samples:
            movable = (isinstance(side, Tensor) and side.requires_grad for side in args[:2])
            if any(movable):
                self._gaps.append((args[0] - args[1]).flatten())
        return result
