"""A regressor's plain error, for when there is neither a threat nor a tolerance."""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor

from selfhealing.api.options import Number
from selfhealing.api.tasks import Amounts


class MeanError(Amounts):
    """Amounts that are judged by their mean absolute error. Of all measures, it alone should fall.

    With several outputs, a sample's error is the largest of theirs.
    """

    measure: ClassVar[str] = "mean error"
    second_measure: ClassVar[str | None] = None
    decisive: ClassVar[bool] = False
    tolerance: Number | None = 0

    def columns(self, answers: dict[str, Tensor]) -> dict[str, Tensor]:
        columns = super().columns(answers)
        return columns | {stage: columns[self.kept.format(stage)] for stage in answers}

    def aggregate(self, labels: Tensor, answers: Tensor) -> Callable[[Tensor], float]:
        return lambda rows: float(answers[rows].mean())
