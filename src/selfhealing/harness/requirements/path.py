"""Choosing a model on the held-out rows without spoiling their verdict.

A model's weights can move along a path: from the plain model at strength 0, through the trained one
at 1, to corrections that overshoot. Points on it are tested from the strongest to the weakest, in
an order that the training rows fix, until one fails. A false claim needs the first point that
breaks a level to pass, so all the tests share one risk. This is the fixed-sequence testing of Learn
then Test (Angelopoulos et al., 2021). A model that fits its training rows better than new ones thus
gets the further margin that it needs.

- Beyond 1, the path goes on away from the plain model. For precision or recall it may move the
  threshold instead, if the training rows show that to be safer.
- The point that is kept is the weakest that also passes at half of the risk, if one does.
- A constraint that the correction itself strains, such as the other side of a disparity, is tested
  from the weakest point on, at a small risk of its own.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from selfhealing._internal.torch.state import in_eval_mode
from selfhealing.api.measurement import chunks_of, measured
from selfhealing.api.requirements import Batch, Part, Requirement, Task
from selfhealing.api.scores import class_scores
from selfhealing.harness.requirements.verdicts.intervals import SumOfMeans, estimates_of
from selfhealing.harness.requirements.verdicts.margins import SamplingMargins
from selfhealing.harness.requirements.verdicts.means import Array

_STRAINED, _FALLBACK = 0.2, 0.05
"""Shares of the risk: for strained constraints, and for the trained model if no point passes."""
_SPARE = 0.5
"""A point that only just passes is the likeliest to be a false claim, so where there is a choice,
the one that is kept passes at this share of the risk."""
_SURVEYED = np.linspace(0, 3, 25)
"""The strengths at which the training rows are measured."""
_MOST_SURVEYED = 20_000
"""Training rows that are enough to plan on."""
_POINTS, _FAR_POINTS = 48, 12
"""Up to one safety margin inside the level, where the choice is mostly made, and beyond that."""
_SURE = 2.5
"""The standard errors in a safety margin, beyond the width of the deciding bound."""
_MOST_SAFETY = 2
"""The first point is at most this many safety margins inside its level on the training rows."""
_PLANNING_RISK = 0.01
"""Of the bound by which the first point is chosen. It steers clear of rates among few rows."""

_Estimates = list[SumOfMeans | None]


def weakest_that_passes(
    model: nn.Module,
    plain: nn.Module,
    task: Task,
    requirements: Sequence[Requirement],
    margins: SamplingMargins,
    tolerance: float,
) -> float:
    """Move `model` to that point, and give the confidence at which it is then to be judged."""
    readings = measured(model, task, task.train, requirements).readings
    errors = zip(*map(margins.errors, readings), strict=True)
    width, trained, held = (torch.cat(each).numpy() for each in errors)
    levels = np.array([each.level + tolerance for each in requirements for _ in each.names])
    room = levels - np.concatenate([each.values for each in readings])
    if not all(each.isfinite().all() for each in map(margins, readings)):
        return margins.confidence  # a group is too small to train for
    safety = width + _SURE * np.hypot(trained, held)
    paths = _paths(plain, model, task, requirements)
    plan = min((path.planned(levels, safety, held) for path in paths), key=attrgetter("shortfall"))
    if plan.shortfall > 0 and (width > 3 * room).any():
        return margins.confidence  # no point is likely to pass, so no risk is set aside
    risk, estimates = 1 - margins.confidence, cache(plan.path.held_out)
    main = risk * (1 - _FALLBACK - _STRAINED * plan.strained.any())

    def passes(strength: float, which: NDArray[np.bool_], risk: float) -> bool:
        return bool((_upper_bounds(estimates(strength), risk, which) <= levels[which]).all())

    passed = list(takewhile(lambda point: passes(point, ~plan.strained, main), plan.strengths))
    unstrained = takewhile(
        lambda point: passes(point, plan.strained, risk * _STRAINED), plan.strengths[::-1]
    )
    candidates = [point for point in unstrained if point in passed] if passed else []
    if not candidates:
        return 1 - risk * _FALLBACK
    spare = (point for point in candidates if passes(point, ~plan.strained, _SPARE * main))
    _set_weights(model, plan.path.weights(next(spare, candidates[0])))
    return 1 - main


def _upper_bounds(estimates: _Estimates, risk: float, which: NDArray[np.bool_]) -> Array:
    chosen = (estimates[at] for at in np.flatnonzero(which))
    return np.array([e.bound(np.array([risk]), upper=True)[0] if e else np.inf for e in chosen])


@dataclass(frozen=True)
class _Plan:
    """What to test, which the training rows alone decide."""

    path: "_Path"
    strengths: list[float]
    """From the strongest to the weakest."""
    strained: NDArray[np.bool_]
    """The constraints that the correction itself strains."""
    shortfall: float
    """How far the first point's bound on the training rows is over its level, in safety margins."""


@dataclass(frozen=True)
class _Path:
    probe: nn.Module
    """A copy of the model, which takes each point's weights in turn."""
    plain: list[Tensor]
    trained: list[Tensor]
    behind: list[Tensor]
    """The weights away from which the path leads, beyond the trained ones."""
    task: Task
    requirements: Sequence[Requirement]

    def weights(self, strength: float) -> list[Tensor]:
        starts = self.plain if strength <= 1 else self.behind
        return [start.lerp(end, strength) for start, end in zip(starts, self.trained, strict=True)]

    def estimates(self, strength: float, part: Part) -> _Estimates:
        _set_weights(self.probe, self.weights(strength))
        readings = measured(self.probe, self.task, part, self.requirements).readings
        return [estimate for reading in readings for estimate in estimates_of(reading, len(part))]

    def held_out(self, strength: float) -> _Estimates:
        assert self.task.held_out is not None
        return self.estimates(strength, self.task.held_out)

    def planned(self, levels: Array, safety: Array, error: Array) -> _Plan:
        part = self.task.train
        if len(part) > _MOST_SURVEYED:
            part = part.take(torch.randperm(len(part))[:_MOST_SURVEYED])
        surveyed = [self.estimates(strength, part) for strength in _SURVEYED]
        slack = np.array([[e.value if e else np.inf for e in row] for row in surveyed]) - levels
        one = int(_SURVEYED.searchsorted(1))
        strained = (slack[one] > slack[0] + error) & (slack[0] + safety < 0)
        if strained.all():
            strained[:] = False
        bounds = np.array([_upper_bounds(row, _PLANNING_RISK, ~strained) for row in surveyed[one:]])
        excess = (bounds - levels[~strained]) / safety[~strained].clip(min=1e-12)
        shortfall = excess.max(1).clip(min=-_MOST_SAFETY)
        strongest = one + int(shortfall.argmin())
        safe = one + int(shortfall.clip(min=-1).argmin())
        first_within = int(np.argmax([*(slack.max(1) <= 0), True]))
        weakest = max(0, min(one, first_within) - 1)
        near = np.linspace(_SURVEYED[weakest], _SURVEYED[safe], _POINTS)
        far = np.linspace(_SURVEYED[safe], _SURVEYED[strongest], _FAR_POINTS)
        strengths = np.unique(np.r_[near, far])[::-1]
        return _Plan(self, strengths.tolist(), strained, float(shortfall.min()))


def _paths(
    plain: nn.Module, trained: nn.Module, task: Task, requirements: Sequence[Requirement]
) -> Iterator[_Path]:
    def away_from(behind: nn.Module) -> _Path:
        start, end = _weights(plain), _weights(trained)
        return _Path(deepcopy(trained), start, end, _weights(behind), task, requirements)

    on_decisions = all(requirement.judged for requirement in requirements)
    if not (on_decisions and _last_layer(trained)):
        yield away_from(plain)
        return
    # Decisions don't depend on the scores' size. A path from larger scores to smaller ones would
    # soon pass through zero, and reverse every decision.
    spread, rescaled = _spread(trained, task), deepcopy(plain)
    factor = spread / _spread(plain, task)
    for weights in _last_layer(rescaled):
        weights.data *= factor
    yield away_from(rescaled)
    if len(task.classes) == 2 and any(requirement.conditional for requirement in requirements):
        for shift in (spread, -spread):
            _last_layer(shifted := deepcopy(trained))[1].data[-1] += shift
            yield away_from(shifted)


def _weights(model: nn.Module) -> list[Tensor]:
    return [weights.detach().clone() for weights in model.parameters() if weights.requires_grad]


def _set_weights(model: nn.Module, values: Sequence[Tensor]) -> None:
    trainable = (weights for weights in model.parameters() if weights.requires_grad)
    for weights, value in zip(trainable, values, strict=True):
        weights.data.copy_(value)


def _last_layer(model: nn.Module) -> list[nn.Parameter]:
    """Give the weight and the bias of the last linear layer, or nothing if it has no bias."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    weights = list(layers[-1].parameters()) if layers else []
    return weights if len(weights) == 2 else []


def _spread(model: nn.Module, task: Task) -> float:
    """Measure how far the class scores' differences vary over some training rows."""
    with torch.no_grad(), in_eval_mode(model):
        scores = class_scores(Batch(model, task, task.train, chunks_of(task.train)[0]).scores)
    return max(1e-6, float((scores - scores[:, :1]).var(0).sum().sqrt()))
