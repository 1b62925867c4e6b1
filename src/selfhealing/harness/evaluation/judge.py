"""The judge: it checks every proposal, runs the real model on it, and keeps the worst case."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from selfhealing.api.attack import Target
from selfhealing.api.errors import AttackError, InputError, brief
from selfhealing.api.scores import margin
from selfhealing.api.threat import Region, per_sample

_Found = TypeVar("_Found")
RANDOM_DRAWS = 32
"""Calls of a random model per judgement."""


class Judge:
    """The worst input so far for each sample of one shard."""

    def __init__(self, model: Target, region: Region, labels: Tensor) -> None:
        self.region, self.labels = region, labels
        self._draws = 1 if model.draws == 1 else RANDOM_DRAWS
        self._model = replace(model, draws=1)
        self.points = region.centre.clone()
        self.clean, self.margins, self.predictions = self.outcome(self.points, labels)
        if self.margins.isposinf().any():
            raise InputError("the model's scores hold NaN on clean inputs")
        self.right = self.clean.clone()
        """Whether the model is right on `points`; for a random model, how often."""
        self.sources = [""] * len(labels)
        """The attack that found each of `points`."""

    def outcome(self, points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Per sample: the rate of right answers, the mean margin, and one prediction."""
        scores = torch.stack([self._model.scores(points) for _ in range(self._draws)])
        valid = ~scores.isnan().any(2)  # NaN is never a right answer
        right = (scores.argmax(2) == labels) & valid
        margins = torch.stack([margin(draw, labels) for draw in scores]).where(valid, torch.inf)
        return right.float().mean(0), margins.mean(0), scores[0].argmax(1)

    @property
    def alive(self) -> Tensor:
        """The rows that no attack has broken yet."""
        return (self.right > 0).nonzero()[:, 0]

    def nearest_misses(self, count: int) -> Tensor:
        alive = self.alive
        return alive[self.margins[alive].argsort(descending=True, stable=True)[:count]]

    def submit(self, source: str, rows: Tensor, proposals: Tensor) -> int:
        """Keep the proposals that are worse for the model. Returns how many samples fell."""
        points = validate_proposals(source, self.region[rows], proposals)
        right, margins, _ = self.outcome(points, self.labels[rows])
        before = self.right[rows]
        worse = (right < before) | ((right == before) & (margins > self.margins[rows]))
        kept = rows[worse]
        self.points[kept], self.right[kept] = points[worse], right[worse]
        self.margins[kept] = margins[worse]
        for row in kept.tolist():
            self.sources[row] = source
        return int((before - right >= 0.5).sum())

    def impose(self, source: str, points: Tensor) -> None:
        """Take `points` as they come: a corruption has no budget."""
        unlimited = replace(self.region, radius=self.region.radius + torch.inf)
        self.points = validate_proposals(source, unlimited, points)
        right, self.margins, _ = self.outcome(self.points, self.labels)
        self.right, self.sources = right.minimum(self.clean), [source] * len(points)

    def error_rate(self, draws: int) -> Tensor:
        """How often the model is wrong on uniformly random points of each sample's ball."""
        guesses = (self._model.scores(self.region.uniform()).argmax(1) for _ in range(draws))
        return torch.stack([guess != self.labels for guess in guesses]).double().mean(0)

    def final(self) -> tuple[Tensor, Tensor]:
        """Robust rates and predictions, from a fresh pass over the worst inputs.

        A random model gets new draws, since the ones that chose a point flatter it. A
        deterministic one must also have been right before, in case batch mates sway it.
        """
        right, _, predictions = self.outcome(self.points, self.labels)
        if self._draws == 1:
            return right.minimum(self.right), predictions
        untouched = (self.points == self.region.centre).flatten(1).all(1)
        return torch.where(untouched, self.clean, right.minimum(self.clean)), predictions


def guarded(source: str, work: Callable[[], _Found]) -> _Found:
    """An attack that crashes fails the evaluation: its samples never count as survivors."""
    try:
        with torch.enable_grad():
            return work()
    except (InputError, AttackError):
        raise
    except Exception as error:
        raise AttackError(f"the attack {source} crashed: {brief(error)}") from error


def validate_proposals(source: str, region: Region, proposals: object) -> Tensor:
    """`proposals` with rounding errors removed. Any real breach of the threat is an error."""
    centre = region.centre
    if not isinstance(proposals, Tensor) or proposals.shape != centre.shape:
        found = (
            tuple(proposals.shape) if isinstance(proposals, Tensor) else type(proposals).__name__
        )
        raise AttackError(f"the attack {source} returned {found}, not {tuple(centre.shape)}")
    proposals = proposals.detach().to(centre)
    if not proposals.isfinite().all():
        raise AttackError(f"the attack {source} returned NaN or infinity")
    points = proposals if region.bounds is None else proposals.clamp(*region.bounds)
    if region.bounds and (points - proposals).abs().max() > 1e-5 * (
        region.bounds[1] - region.bounds[0]
    ):
        raise AttackError(f"the attack {source} left the bounds {region.bounds}: clip its result")
    distance = region.size(points.double() - centre.double())
    rounding = torch.finfo(centre.dtype).eps * region.size(centre.abs().maximum(points.abs()))
    if (over := distance > region.radius * (1 + 1e-4) + 4 * rounding).any():
        raise AttackError(
            f"the attack {source} moved an input by {distance[over].max():.4g} in {region.norm}, "
            f"past the budget {region.radius[over].max():.4g}: use region.project"
        )
    # The last bit of x + δ is let be: a model that rounds may flip on the very edge of the ball.
    outside = per_sample(distance > region.radius + rounding, centre)
    scale = per_sample(region.radius / distance.clamp(min=1e-300), centre)
    return torch.where(outside, (centre + (points.double() - centre) * scale).to(centre), points)
