"""Finding a model's raw logits behind a softmax, a hard label or any other last step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.models.scorer import Scorer
from selfhealing._internal.torch.intercept import Intercept
from selfhealing.api.scores import class_scores
from selfhealing.harness.evaluation.suite.surrogates import WEIGHTED


class Tail(Intercept):
    """Records the score-shaped tensors from the last layer with weights onwards."""

    def __init__(self, batch: int, classes: int) -> None:
        super().__init__()
        self._batch, self._widths = batch, {classes, 1 if classes == 2 else classes}
        self.seen: list[Tensor] = []

    def handle(self, name: str, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        result = run(*args)
        scores = isinstance(result, Tensor) and result.is_floating_point() and result.ndim > 0
        if scores and len(result) == self._batch and result.numel() // self._batch in self._widths:
            if name.strip("_") in WEIGHTED:
                self.seen.clear()
            self.seen.append(result.reshape(self._batch, -1).clone())
        return result


def find_head(model: Scorer, inputs: Tensor) -> tuple[int, bool] | None:
    """Return where in the `Tail` the logits are, and whether the output is just their softmax.

    They are the first tensor that predicts as the model does. None means that the output is
    already as good.
    """
    if model.form != "classes":
        return None
    with Tail(len(inputs), model.classes) as tail:
        output = model(inputs)
    for index, candidate in enumerate(map(class_scores, tail.seen)):
        if (candidate.argmax(1) == output.argmax(1)).float().mean() < 0.95:
            continue
        if _proportional(candidate, output):
            return None
        squashed = output[:, 1] if model.threshold else output
        for later in map(class_scores, tail.seen[index:]):
            soft = later.softmax(1)[:, 1] if model.threshold else later.softmax(1)
            if _proportional(later, candidate) and torch.allclose(soft, squashed, atol=1e-5):
                return index, True
        return index, False
    return None


def _proportional(first: Tensor, second: Tensor) -> bool:
    """Say whether two sets of scores differ only by a shift per sample and one positive factor."""
    centred = [
        (scores - scores.mean(1, keepdim=True)).cpu().double().flatten()
        for scores in (first, second)
    ]
    unit = [scores / scores.norm() for scores in centred]
    return bool(torch.dot(*unit) > 1 - 1e-8)
