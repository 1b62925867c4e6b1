"""The criteria of regression and segmentation, and which criterion some labels call for.

**Several labels.** With rows of 0 and 1 as labels, the three numbers are mean average precision. So
they are for a Hugging Face model whose `problem_type` is multi-label, however its labels are given.
The same attacks and diagnostics run, on the summed binary cross-entropy. Each sample keeps its
input of highest loss, which need not be the worst for the ranking. Intervals and the paired test
come from 400 resamples.

**Amounts.** With several outputs, a sample's error is the largest of theirs. To find the worst
error, every sample is attacked again with its error so far as the tolerance, while that error
grows, up to five times. A model that gives only scores also meets up to 2,048 corners of each
sample's region. `sh.heal(regressor, (x, amounts), eps=0.01)` takes `tolerance` too, and
`max_drop` then limits the fall in the share that is within it. The default is the error that the
model stays within on nine samples in ten. Without labels, give it, since nothing else shows that
the model regresses. Against a threat, it trains on Huber's loss in units of the tolerance.

**Masks.** With masks of shape (samples, height, width) as labels, the model returns (samples,
classes, height, width). Smaller scores are interpolated to the masks' size, and one channel stands
for two classes. Pixels of value 255 don't count, or those of `ignore_index`.

`clean`, `oblivious` and `robust` are then pixel accuracy, and `result.mean_iou` has the mean IoU by
the same three names. Both are taken over all images' pixels, with intervals from 400 resamples of
the images. Each image keeps the input on which the fewest of its pixels are right, which need not
be the worst for IoU.

Cross-entropy spends its gradient on pixels that are wrong already. So under a norm ball the cascade
uses cross-entropy on the pixels that are still right, and a smooth count of the wrong ones, each in
a ball that starts twice too large (after Croce, Singh and Hein, 2024). `heal` trains on
cross-entropy, and its `max_drop` is in pixel accuracy.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing._internal.torch.precision import lower_median
from selfhealing.api.criterion import Criterion, Goal, MultiLabel, Targeted
from selfhealing.api.data import IGNORED
from selfhealing.api.scores import amount_scores, pixel_scores

_NOTABLE_LOSS = 0.02
"""An image falls to a later attack if it loses this share of its pixels more."""


def criterion_for(labels: Tensor, targeted: bool = False) -> Criterion:
    if labels.is_floating_point():
        return Amounts()
    if labels.ndim > 1:
        return MultiLabel() if labels.ndim == 2 else Masks()
    return Targeted() if targeted else Criterion()


def output_loss(output: Any, labels: Tensor) -> Tensor:
    """Each sample's training loss, from what the model returned."""
    criterion = criterion_for(labels)
    return criterion.training_loss(criterion.read(output), labels)


class Amounts(Criterion):
    """A regressor is right while each of its outputs is within the tolerance of its label.

    A row of labels has the amounts and then the tolerance. A row of scores has the outputs and
    then their negatives, so that too high and too low are rivals, as wrong classes are.
    """

    measure, second_measure, kept = "share within tolerance", "mean error", "{}_error"

    def read(self, output: Any) -> Tensor:
        return amount_scores(output)

    def training_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Huber's, on the errors in units of the tolerance."""
        amounts, unit = labels[:, :-1].to(scores), labels[:, -1:].to(scores).clamp(min=1e-12)
        errors = (scores[:, : amounts.shape[1]] - amounts) / unit
        return functional.huber_loss(errors, torch.zeros_like(errors), reduction="none").mean(1)

    def chance(self, labels: Tensor) -> float:
        return float(
            self.correct(self.read(lower_median(labels, 0)[None, :-1]), labels).float().mean()
        )

    def excess(self, scores: Tensor, labels: Tensor) -> Tensor:
        """How far each output is beyond the tolerance, in each direction."""
        amounts, tolerance = labels[:, :-1], labels[:, -1:]
        return scores - torch.cat([amounts, -amounts], 1) - tolerance

    def lead(self, scores: Tensor, labels: Tensor) -> Tensor:
        return self.excess(scores, labels).amax(1)

    def correct(self, scores: Tensor, labels: Tensor) -> Tensor:
        return self.lead(scores, labels) <= 0

    def loss(self, scores: Tensor, goal: Goal) -> Tensor:
        excess = self.excess(scores, goal.labels)
        return (
            excess.amax(1) if goal.rivals is None else excess.gather(1, goal.rivals[:, None])[:, 0]
        )

    def rivals(self, scores: Tensor, labels: Tensor, most: int) -> Tensor:
        return self.excess(scores, labels).topk(min(most, scores.shape[1]), dim=1).indices

    def answers(self, scores: Tensor, labels: Tensor) -> Tensor:
        """The outputs, and then the largest of their errors."""
        outputs = scores[:, : scores.shape[1] // 2]
        error = (outputs - labels[:, :-1]).abs().nan_to_num(torch.inf, torch.inf)
        return torch.cat([outputs, error.amax(1, keepdim=True)], 1)

    def shown(self, labels: Tensor) -> Tensor:
        return labels[:, :-1].squeeze(1)

    def columns(self, answers: dict[str, Tensor]) -> dict[str, Tensor]:
        errors = torch.stack([each[:, -1] for each in answers.values()]).cummax(0).values
        outputs = super().columns({name: self.shown(each) for name, each in answers.items()})
        return outputs | dict(zip(map(self.kept.format, answers), errors, strict=True))


class Masks(Criterion):
    """Each pixel has a class, or is `IGNORED`. Scores are (batch, classes, height, width).

    No image is simply wrong, so each keeps the input on which the fewest of its pixels are right.
    """

    measure, decisive = "pixel accuracy", False
    second_measure, kept = "mean IoU", "{}_pixels"

    def read(self, output: Any) -> Tensor:
        return pixel_scores(output)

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
        """Scores at a lower resolution are interpolated to the masks', as is the custom."""
        if scores.shape[2:] == labels.shape[1:]:
            return scores
        mode = "bilinear" if labels.ndim == 3 else "trilinear"
        return functional.interpolate(scores, labels.shape[1:], mode=mode)

    def pixel_margins(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Each pixel's best wrong score less its true one."""
        scores, own = self.at_size(scores, labels), labels.clamp(min=0)[:, None]
        return scores.scatter(1, own, -torch.inf).amax(1) - scores.gather(1, own)[:, 0]

    def mean(self, values: Tensor, labels: Tensor) -> Tensor:
        """Each image's mean of `values` over the pixels that count."""
        known = (labels != IGNORED).flatten(1)
        return values.flatten(1).where(known, 0).sum(1) / known.sum(1).clamp(min=1)

    def lead(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Less the share of right pixels. What is less than a pixel's worth breaks ties."""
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

    def rivals(self, scores: Tensor, labels: Tensor, most: int) -> Tensor:
        return labels.new_empty(len(labels), 0)

    def answers(self, scores: Tensor, labels: Tensor) -> Tensor:
        """(images, 3, classes): the pixels that are right, that are labelled, and predicted."""
        best, predicted = self.at_size(scores, labels).max(1)
        known, empty = labels != IGNORED, labels.new_zeros(len(labels), scores.shape[1])
        right, own = (predicted == labels) & ~best.isnan(), labels.clamp(min=0)
        pairs = (own, right), (own, known), (predicted, known & ~best.isnan())
        counts = [empty.scatter_add(1, at.flatten(1), add.flatten(1).long()) for at, add in pairs]
        return torch.stack(counts, 1)

    def shown(self, labels: Tensor) -> None:
        return None

    def columns(self, answers: dict[str, Tensor]) -> dict[str, Tensor]:
        shares = {name: each[:, 0].sum(1) / each[:, 1].sum(1) for name, each in answers.items()}
        return shares | {self.kept.format(name): each for name, each in answers.items()}

    def aggregate(self, labels: Tensor, answers: Tensor) -> Callable[[Tensor], float]:
        right, labelled, _ = answers.sum(2).T
        return lambda rows: float(right[rows].sum() / labelled[rows].sum().clamp(min=1))

    def mean_iou(self, labels: Tensor, answers: Tensor) -> Callable[[Tensor], float]:
        """Over the classes that occur in the masks or the predictions, from all images' pixels."""

        def on(rows: Tensor) -> float:
            right, labelled, predicted = answers[rows].sum(0)
            return float((right / (labelled + predicted - right)).nanmean().nan_to_num())

        return on
