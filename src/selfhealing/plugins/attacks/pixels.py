"""The cascade's attack on a segmenter (after Croce, Singh and Hein, 2024).

Cross-entropy spends its gradient on pixels that are wrong already. These losses let go of them.
Each run starts in a ball that is twice too large, and narrows it.
"""

from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from selfhealing.api.attack import Goal, Target
from selfhealing.api.tasks import Masks
from selfhealing.api.threat import Region, per_sample
from selfhealing.plugins.attacks.climb import climb
from selfhealing.plugins.attacks.steps import Best

_STEPS = {"quick": 10, "standard": 25, "thorough": 100}
"""The steps in each stage of a run."""


class StillRight(Masks):
    """Cross-entropy on the pixels that are still right."""

    def loss(self, scores: Tensor, goal: Goal) -> Tensor:
        scores = self.at_size(scores, goal.labels)
        losses = functional.cross_entropy(scores, goal.labels, reduction="none")
        return self.mean(losses * (scores.argmax(1) == goal.labels), goal.labels)


class Wavering(Masks):
    """A smooth count of the wrong pixels, whose gradient goes to those near their boundary."""

    width: float = 0.15
    """As a share of the image's mean margin in size, so that the scores' scale doesn't matter."""

    def loss(self, scores: Tensor, goal: Goal) -> Tensor:
        margins = self.pixel_margins(scores, goal.labels)
        scale = self.width * self.mean(margins.detach().abs(), goal.labels).clamp(min=1e-20)
        return self.mean((margins / per_sample(scale, margins)).sigmoid(), goal.labels)


_RUNS: tuple[tuple[tuple[Masks, float, float], ...], ...] = (
    ((Wavering(width=1.0), 2, 1), (Wavering(width=0.5), 1.5, 0.5), (Wavering(width=0.25), 1, 0.3)),
    ((StillRight(), 2, 1), (StillRight(), 1.5, 0.5), (StillRight(), 1, 0.3)),
)
"""Each stage's loss, its radius in budgets, and its first step."""
_REFINEMENTS = ((0.15, 0.2), (0.05, 0.05))
"""The width of the loss and the first step, in each of the last runs at full precision."""


def attack(target: Target, region: Region, labels: Tensor, effort: str) -> Tensor:
    """Return the points of `region` at which the most pixels were found to be wrong."""
    best, goal = Best(region.centre), Goal(labels)
    steps = _STEPS[effort] * region.norm.slowness
    runs = _RUNS[:1] if effort == "quick" else _RUNS
    for run in runs:
        points = region.centre
        for loss, widening, size in run:
            ball, view = region.resized(widening), replace(target.rough, criterion=loss)
            points, values = climb(view, ball, goal, ball.project(points), steps, size)
        best.offer(points, values)
    for width, size in _REFINEMENTS:
        view = replace(target, criterion=Wavering(width=width))
        best.points, _ = climb(view, region, goal, best.points, steps, size)
    return best.points
