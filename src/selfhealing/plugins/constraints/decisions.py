"""What constraints on a classifier's decisions share: the positive class, and a smooth stand-in."""

from typing import Annotated, ClassVar

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from selfhealing._internal.tables.encoding import folded, usual_positive
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.options import Number, Plugin
from selfhealing.api.requirements import Batch, Task
from selfhealing.api.scores import class_scores, margin

Name = Annotated[str, BeforeValidator(str)]


def position(what: str, name: str, known: tuple[str, ...]) -> int:
    """Where `name` is in `known`: as it is spelt or, failing that, in any case."""
    spellings = [folded(each) for each in known]
    if name not in known and folded(name) not in spellings:
        raise unknown(what, name, known)
    return known.index(name) if name in known else spellings.index(folded(name))


def predicted(batch: Batch) -> Tensor:
    scores = class_scores(batch.scores).detach()
    # A comparison is several times quicker than a search along so short an axis.
    return (scores[:, 1] > scores[:, 0]).long() if scores.shape[1] == 2 else scores.argmax(1)


class OnDecisions(Plugin):
    """Gradients come from a sigmoid of the margin, and multipliers follow the true rates.

    Margins are scaled to a root mean square of 1, so that mere loss of confidence gains nothing.
    """

    from_predictions: ClassVar[bool] = True

    sharpness: Number = Field(default=5.0, gt=0)
    """The slope of the sigmoid that stands in for a decision."""

    def softly(self, batch: Batch, classes: Tensor | int) -> Tensor:
        """Near 1 for each sample that is predicted to be of `classes`, and near 0 for others."""
        return self.lead(batch, classes).sigmoid()

    def lead(self, batch: Batch, classes: Tensor | int) -> Tensor:
        """How far each sample's score for `classes` is ahead, scaled and times the sharpness."""
        scores = class_scores(batch.scores)
        if scores.shape[1] == 2 and isinstance(classes, int):
            lead = scores[:, classes] - scores[:, 1 - classes]
        else:
            lead = -margin(scores, torch.zeros_like(scores[:, 0], dtype=torch.long) + classes)
        return self.sharpness * lead * (batch.mean(lead.square()) + 1e-4).rsqrt()


class OnPositiveClass(OnDecisions):
    positive: Name | None = None
    """The favourable class. It can be left out for labels such as 0 and 1, or no and yes."""

    def with_default_positive(self, name: str) -> "OnPositiveClass":
        """Return this constraint with `name` as its positive class, unless it has one already."""
        return self.model_copy(update={"positive": name}) if self.positive is None else self

    def positive_class(self, task: Task, who: str, symmetric: bool = False) -> int:
        """Find the positive class's number. A `symmetric` constraint takes either of two."""
        task.needs_classes(who)
        if self.positive is not None:
            return position("class", self.positive, task.classes)
        if (usual := usual_positive(task.classes)) is not None:
            return usual
        if symmetric and len(task.classes) == 2:
            return 1
        choices = " or ".join(map(repr, task.classes[:5]))
        raise InputError(f"{who} needs `positive`, the favourable class: {choices}")
