"""What meeting the requirements cost: the model beside the plain one, and beside a constant.

A constant meets most requirements, so "met" says little of a model that is nearly one.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.state import in_eval_mode
from selfhealing.api.measurement import chunks_of
from selfhealing.api.requirements import Batch, Part, Task, squared_error
from selfhealing.api.scores import class_scores
from selfhealing.harness.core.stats import Interval, Share
from selfhealing.harness.requirements.verdicts.means import mean_interval

_LEAST_VARIETY = 1 / 3
"""A model is nearly constant if it leaves its usual answer less than this often, beside the labels,
or if its amounts have less than a third of the plain model's spread."""
_USUAL_SHARE = 0.8
"""Among many classes, its usual answer must also be this share of all."""


@dataclass(frozen=True)
class Cost:
    baselines: dict[str, Interval] = field(default_factory=dict)
    """The accuracy or the squared error of the `constant` model, and of any `plain` one."""
    nearly_constant: bool = False
    notes: tuple[str, ...] = ()


def answers(model: nn.Module, task: Task, part: Part) -> Tensor:
    """Give the class that `model` chooses for each row of `part`, or its amount."""
    with torch.no_grad(), in_eval_mode(model):
        scores = torch.cat(
            [Batch(model, task, part, rows).scores.cpu() for rows in chunks_of(part)]
        )
    return scores.flatten() if task.loss is squared_error else class_scores(scores).argmax(1)


def cost_of(model: nn.Module, plain: nn.Module | None, task: Task) -> Cost:
    """Measure it on the held-out rows if there are any. A loss of the user's has no constant."""
    part, where = (task.held_out, "held-out") if task.held_out else (task.train, "training")
    if task.loss not in (None, squared_error) or part.labels.ndim != 1:
        return Cost()
    part, training = (
        each if each.labelled is None else each.take(each.labelled) for each in (part, task.train)
    )
    own = answers(model, task, part)
    plains = None if plain is None else answers(plain, task, part)
    if task.loss is squared_error:
        return _of_amounts(own, plains, part.labels, float(training.labels.mean()), where)
    usual = int(training.labels.bincount().argmax())
    baselines: dict[str, Interval] = {"constant": Share.of(part.labels == usual)}
    others = f"always answering {task.classes[usual]!r} has {baselines['constant'].value:.1%}"
    if plains is not None:
        baselines["plain"] = Share.of(plains == part.labels)
        others = f"the plain model has {baselines['plain'].value:.1%} and {others}"
    accuracy = (own == part.labels).double().mean()
    beside = f"Its accuracy on the {where} rows is {accuracy:.1%}, where {others}."
    constancy = constancy_notes(own, part.labels, task.classes, plains)
    return Cost(baselines, bool(constancy), (beside, *constancy))


def constancy_notes(
    own: Tensor, labels: Tensor, classes: tuple[str, ...], plain: Tensor | None = None
) -> list[str]:
    """Name a model whose classes are nearly all one, where the labels are not."""
    usual = int(own.bincount().argmax())
    share, of_labels = (float((each == usual).double().mean()) for each in (own, labels))
    variety = 1 - float(labels.bincount().max()) / len(labels)
    if share < _USUAL_SHARE or 1 - share >= _LEAST_VARIETY * variety:
        return []
    others = f"{of_labels:.0%} have that label"
    if plain is not None:
        others = f"the plain model does for {(plain == usual).double().mean():.0%} and {others}"
    answer = f"it answers {classes[usual]!r} for {share:.0%} of the rows"
    return [f"The model is nearly constant: {answer}, where {others}."]


def _of_amounts(
    own: Tensor, plain: Tensor | None, targets: Tensor, mean: float, where: str
) -> Cost:
    baselines = {"constant": mean_interval((targets - mean).square())}
    others = f"always answering the mean has {baselines['constant'].value:.4g}"
    if plain is not None:
        baselines["plain"] = mean_interval((targets - plain).square())
        others = f"the plain model has {baselines['plain'].value:.4g} and {others}"
    error = (targets - own).square().mean()
    notes = [f"Its squared error on the {where} rows is {error:.4g}, where {others}."]
    # Without a plain model, the yardstick is one that explains a tenth of the variance.
    yardstick = (
        _LEAST_VARIETY * targets.std(correction=0) if plain is None else plain.std(correction=0)
    )
    if constant := bool((spread := own.std(correction=0)) < _LEAST_VARIETY * yardstick):
        notes.append(
            f"The model is nearly constant: its answers have a standard deviation of {spread:.3g}, "
            f"and the targets one of {targets.std(correction=0):.3g}."
        )
    return Cost(baselines, constant, tuple(notes))
