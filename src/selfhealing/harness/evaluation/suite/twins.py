"""Whether a file's conversion to torch may stand in for the file under attack."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from selfhealing._internal.models.outside import outside_of, twin_of
from selfhealing._internal.models.scorer import Scorer
from selfhealing.api.errors import InputError, brief
from selfhealing.api.modality import Finding
from selfhealing.api.region import Region
from selfhealing.api.scores import score_tensor
from selfhealing.harness.evaluation.suite.forwards import Scores, borrowing

_SAME, _ALIKE = 1e-3, 0.2
"""Gaps between their scores, as shares of those. Integer kernels that saturate leave the second."""


class _Guided(nn.Module):
    """The file's own scores, with the gradient of its conversion."""

    def __init__(self, model: Scores, twin: Scores) -> None:
        super().__init__()
        self._scores = borrowing(_unread(model), _unread(twin))

    def forward(self, inputs: Tensor) -> Tensor:
        return self._scores(inputs)


def _unread(scorer: Scores) -> Scores:
    """Keep a task's own reading of the output from being applied twice."""
    if isinstance(scorer, Scorer) and scorer.form == "other":
        return replace(scorer, read=score_tensor)
    return scorer


def stand_in(
    scorer: Callable[[nn.Module, Tensor], Scores], model: nn.Module, region: Region
) -> tuple[nn.Module, list[Finding]]:
    """Choose what to attack for `model`, by its scores on some clean inputs and some changed."""
    if (twin := twin_of(model)) is None:
        return model, []
    points = torch.cat([region.centre[:4], region[:4].random()])
    real = scorer(model, points)
    scores = real(points)
    try:
        converted = scorer(twin, points)
        gap = (converted(points) - scores).norm() / (scores - scores.mean(1, keepdim=True)).norm()
    except (InputError, KeyError) as error:
        cause = brief(error.__cause__) if error.__cause__ else str(error)
    else:
        outside = outside_of(model)
        if gap <= _SAME and not (outside and outside.own_answers):
            return twin, []
        if gap <= _ALIKE:
            return _Guided(real, converted), []
        cause = "it gives other scores than the file"
    message = f"The attacks used scores alone, as the conversion to torch failed: {cause}."
    return model, [Finding("no-conversion", message)]
