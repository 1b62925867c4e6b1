"""Tests of whether a model's gradient is true."""

from dataclasses import dataclass

import torch
from torch import Tensor

from selfhealing._internal.torch.state import seeded
from selfhealing.api.attack import Forward, Goal, PassCounter, Target
from selfhealing.api.threat import Region

_MOST_SURPRISE = 0.8
"""A gradient misleads if a short step misses the rise that it predicts by this share."""


@dataclass(frozen=True)
class Health:
    """How far one view's gradient can be believed."""

    gradient: Tensor
    zero: float
    """The share of samples with no gradient at all."""
    nan: float
    misleading: bool
    """Whether a short step along it changes the loss by something else than it predicts."""

    @property
    def sound(self) -> bool:
        return self.zero < 0.1 and not self.nan and not self.misleading

    def resembles(self, other: "Health", closeness: float = 0.999) -> bool:
        """Say whether the mean cosine between the two gradients is over `closeness`."""
        ours, theirs = _unit_rows(self.gradient), _unit_rows(other.gradient)
        return bool((ours - theirs).square().sum(1).mean() / 2 < 1 - closeness)


def _unit_rows(gradient: Tensor) -> Tensor:
    rows = gradient.cpu().double().flatten(1)
    unit: Tensor = rows / rows.norm(dim=1, keepdim=True).clamp(min=1e-300)
    return unit


def _pooled(forward: Forward) -> Forward:
    """Average the scores of all pixels, so that any model is probed as a classifier is."""

    def pooled(inputs: Tensor) -> Tensor:
        scores = output[0] if isinstance(output := forward(inputs), tuple) else output
        return scores.flatten(2).mean(2) if scores.ndim > 2 else scores

    return pooled


def health(forward: Forward, region: Region, counter: PassCounter) -> Health:
    """Compare the gradient of the margin with what a step of an eighth of the budget brings."""
    target = Target(_pooled(forward), counter)
    with seeded(0):  # the same draws each time, so that a random model's noise cancels
        scores = target.scores(region.centre)
    leader, rival = scores.nan_to_num().topk(2, dim=1).indices.T
    goal = Goal(leader, rival)

    def raw(rows: slice) -> list[Tensor]:
        points = region.centre[rows].clone().requires_grad_()
        with torch.enable_grad():
            loss = goal[rows](target(points)).sum()
        if not loss.requires_grad:
            return [torch.zeros_like(points)]
        return list(torch.autograd.grad(loss, points, materialize_grads=True))

    with seeded(0):
        (gradient,) = counter.batched(len(region), raw)
    nan = ~gradient.isfinite().flatten(1).all(1)
    gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
    zero = (gradient == 0).flatten(1).all(1) & ~nan
    step = (region.furthest(gradient) - region.centre) / 8
    with seeded(0):
        reached = goal(target.scores(region.centre + step))
    predicted = (gradient * step).flatten(1).sum(1)
    surprise = (reached - goal(scores) - predicted).abs()
    wrong = (surprise > _MOST_SURPRISE * predicted) & (reached <= 0)
    misleading = bool((wrong & ~zero & ~nan).float().mean() > 0.5)
    return Health(gradient, float(zero.float().mean()), float(nan.float().mean()), misleading)


def dead_values(target: Target, region: Region, probed: Health) -> Tensor:
    """Mark the input values whose gradient is exactly zero; for a random model, on every draw."""
    dead = probed.gradient == 0
    if target.draws > 1 and dead.any():
        target = Target(_pooled(target.forward), target.counter, target.draws)
        with seeded(0):
            goal = Goal(target.scores(region.centre).argmax(1))
            dead &= target.gradient(region.centre, goal)[1] == 0
    return dead
