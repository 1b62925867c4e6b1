"""Segmentation: each pixel has a class."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any, ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.models.scorer import Scorer
from selfhealing.api.criterion import Goal
from selfhealing.api.errors import InputError
from selfhealing.api.labels import IGNORED, check_labels
from selfhealing.api.scores import pixel_scores
from selfhealing.api.task import ClassCredit, PredictionTask
from selfhealing.api.tasks.classes import check_whole_numbers, divergence
from selfhealing.api.tensors import AnyTensors, resampled

USUAL_IGNORE = 255
"""PASCAL VOC and Cityscapes mark the pixels that don't count with this value."""
_NOTABLE_LOSS = 0.02
"""An image falls to a later attack if it loses this share of its pixels more."""
_MOST_SCORES, _FEWEST_PIXELS = 2**16, 2**10
"""`heal` compares an image at as many pixels as give this many scores, since it keeps them all."""


class Masks(PredictionTask):
    """Each pixel has a class, or is `IGNORED`. Scores are (batch, classes, height, width).

    No image is simply wrong, so each keeps the input on which the fewest of its pixels are right.
    """

    measure: ClassVar[str] = "pixel accuracy"
    decisive: ClassVar[bool] = False
    second_measure: ClassVar[str | None] = "mean IoU"
    kept: ClassVar[str] = "{}_pixels"
    ignore_index: int | None = None
    """The value of pixels that don't count. The default is 255."""
    size: tuple[PositiveInt, ...] | None = None
    """The grid on which scores and masks of any size are compared, which `heal` sets."""

    def for_example(self, output: Any, labels: AnyTensors | None) -> "Masks":
        scores = pixel_scores(output)
        if not (grid := scores.shape[2:]):
            raise InputError(f"masks need scores for each pixel, not shape {tuple(scores.shape)}")
        if isinstance(labels, Tensor):
            self.check_labels(masks := self.labels_from(labels, scores), scores)
            grid = masks.shape[1:]
        pixels = max(_FEWEST_PIXELS, _MOST_SCORES // scores.shape[1])
        factor = min(1, pixels / prod(grid)) ** (1 / len(grid))
        size = self.size or tuple(max(1, round(factor * length)) for length in grid)
        return self.model_copy(update={"size": size})

    def read(self, output: Any) -> Tensor:
        return _interpolated(pixel_scores(output), self.size)

    def scorer(self, model: nn.Module, inputs: AnyTensors) -> Scorer:
        scorer = Scorer.probe(model, inputs)
        if self.size is None:
            return scorer
        return replace(scorer, read=lambda output: _interpolated(scorer.read(output), self.size))

    def labels_from(self, given: Tensor, inputs: AnyTensors) -> Tensor:
        if given.ndim < 3:
            raise InputError("ignore_index is for masks, of shape (samples, height, width)")
        check_whole_numbers(given)
        masks = given.long().squeeze(1) if given.ndim > 3 else given.long()
        ignored = self.ignore_index
        if ignored is None and masks.max() == USUAL_IGNORE:
            if ((masks == 0) | (masks == USUAL_IGNORE)).all():
                raise InputError(
                    "the masks hold only 0 and 255: divide them by 255 or, if 255 marks pixels "
                    "without a label, give ignore_index=255"
                )
            ignored = USUAL_IGNORE
        masks = resampled(masks, self.size or ())
        return masks if ignored is None else masks.where(masks != ignored, IGNORED)

    def own_labels(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def check_labels(self, labels: Tensor, scores: Tensor) -> None:
        size, own_size = labels.shape[1:], scores.shape[2:]
        classes_last = own_size != size and scores.shape[1:-1] == size
        if not own_size or len(own_size) != len(size) or classes_last:
            raise InputError(
                f"for masks of shape {tuple(size)}, the model must return (batch, classes, "
                f"{', '.join(map(str, size))}), not {tuple(scores.shape)}"
            )
        if not len(known := labels[labels != IGNORED]):
            raise InputError("every pixel of the masks is ignored")
        check_labels(known, scores.shape[1], "the masks' values, apart from ignore_index,")

    def distance(self, scores: Tensor, reference: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the mean over the pixels of their Kullback-Leibler divergences."""
        return divergence(scores, reference, temperature).sum(1).flatten(1).mean(1) * temperature

    def credit_by_class(self, scores: Tensor, labels: Tensor) -> ClassCredit:
        right, labelled, _ = self.answers(scores, labels).unbind(1)
        rows, classes = labelled.nonzero(as_tuple=True)
        return ClassCredit(rows, classes, right[rows, classes] / labelled[rows, classes])

    def training_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        return self.loss(scores, Goal(labels))

    def hits(self, scores: Tensor, labels: Tensor) -> Tensor:
        best, predicted = self.at_size(scores, labels).max(1)
        return ((predicted == labels) & ~best.isnan()) | (labels == IGNORED)

    def credit(self, scores: Tensor, labels: Tensor) -> Tensor:
        return self.mean(self.hits(scores, labels).float(), labels)

    def chance(self, labels: Tensor) -> float:
        counts = labels[labels != IGNORED].bincount(minlength=1)
        return 1 - float(counts.sum() - counts.max()) / labels.numel()

    def at_size(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Interpolate scores of a lower resolution to the masks', as is the custom."""
        return _interpolated(scores, labels.shape[1:])

    def pixel_margins(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return each pixel's best wrong score less its true one."""
        scores, own = self.at_size(scores, labels), labels.clamp(min=0)[:, None]
        return scores.scatter(1, own, -torch.inf).amax(1) - scores.gather(1, own)[:, 0]

    def mean(self, values: Tensor, labels: Tensor) -> Tensor:
        """Return each image's mean of `values` over the pixels that count."""
        known = (labels != IGNORED).flatten(1)
        return values.flatten(1).where(known, 0).sum(1) / known.sum(1).clamp(min=1)

    def lead(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return minus the share of right pixels. A term below one pixel's worth breaks ties."""
        margins = self.pixel_margins(scores, labels).nan_to_num(torch.inf)
        nearness = self.mean((-margins).sigmoid(), labels) / labels[0].numel()
        return -self.mean((margins <= 0).to(margins), labels) - nearness / 2

    def correct(self, scores: Tensor, labels: Tensor) -> Tensor:
        return scores.new_ones(len(scores), dtype=torch.bool)

    def worsened(self, before: Tensor, after: Tensor) -> Tensor:
        return after > before + _NOTABLE_LOSS

    def loss(self, scores: Tensor, goal: Goal) -> Tensor:
        scores = self.at_size(scores, goal.labels)
        return self.mean(
            functional.cross_entropy(scores, goal.labels, reduction="none"), goal.labels
        )

    def answers(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Count the right, the labelled and the predicted pixels, as (images, 3, classes)."""
        best, predicted = self.at_size(scores, labels).max(1)
        known, empty = labels != IGNORED, labels.new_zeros(len(labels), scores.shape[1])
        right, own = (predicted == labels) & ~best.isnan(), labels.clamp(min=0)
        pairs = (own, right), (own, known), (predicted, known & ~best.isnan())
        counts = [empty.scatter_add(1, at.flatten(1), add.flatten(1).long()) for at, add in pairs]
        return torch.stack(counts, 1)

    def shown(self, labels: Tensor) -> None:
        return None

    def columns(self, answers: dict[str, Tensor]) -> dict[str, Tensor]:
        shares = {
            name: counts[:, 0].sum(1) / counts[:, 1].sum(1) for name, counts in answers.items()
        }
        return shares | {self.kept.format(name): counts for name, counts in answers.items()}

    def aggregate(self, labels: Tensor, answers: Tensor) -> Callable[[Tensor], float]:
        right, labelled, _ = answers.sum(2).T
        return lambda rows: float(right[rows].sum() / labelled[rows].sum().clamp(min=1))

    def mean_iou(self, labels: Tensor, answers: Tensor) -> Callable[[Tensor], float]:
        """Return mean IoU as a function of some images, over the classes that occur in them."""

        def on_images(rows: Tensor) -> float:
            right, labelled, predicted = answers[rows].sum(0)
            return float((right / (labelled + predicted - right)).nanmean().nan_to_num())

        return on_images


def _interpolated(scores: Tensor, size: Sequence[int] | None) -> Tensor:
    if size is None or scores.shape[2:] == tuple(size):
        return scores
    return functional.interpolate(scores, size, mode="bilinear" if len(size) == 2 else "trilinear")
