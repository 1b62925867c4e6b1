"""Attacks of other kinds than the exact gradient, each as a series of rounds of growing effort.

Round 0 is the trial. The suite decides which samples a later round gets, and whether there is one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from torch import Tensor

from selfhealing._internal.registry.lookup import build
from selfhealing.api.attack import Goal, Target
from selfhealing.api.threat import Region
from selfhealing.harness.evaluation.suite.estimates import Estimated
from selfhealing.harness.evaluation.suite.softening import softened

EXACT, SOFTENED, SUBSTITUTE = "exact gradients", "softened gradients", "substitute gradients"
ESTIMATED, RANDOM = "gradients estimated from scores", "random search"
SWEPT = "sweeps of single values"
BY_SCORES = (ESTIMATED, RANDOM, SWEPT)
KINDS = (EXACT, SOFTENED, SUBSTITUTE, *BY_SCORES)

SOFTENINGS = {"first layer": (1, (0.5, 0.25, 1.0)), "all layers": (inf, (0.2, 0.5, 0.08))}
"""How many activations are softened, and by what widths in turn. A single-step training often
hides the gradient in the first layer alone, where softening the others only adds error."""
_WARM_AREA = 0.03
"""The share of the input that a random search's patches first cover, when it has a good start."""
_QUERIES = (40, 250, 500)
"""In each round of a random search from the best points. The last figure repeats."""
_BLIND_QUERIES = {"quick": (200,), "standard": (1500, 5000), "thorough": (5000,) * 4}
"""Where gradients fail, the odd rounds start from nothing, with these numbers of queries."""
_GROUPS = (32, 96, 256)
"""In each round, the groups of values whose slopes are estimated apart."""
_SWEEPS = ({"queries": 200, "levels": 9}, {"queries": 1500, "levels": 21})
"""The trial's sweep, and the later ones."""
_RICH = 0.2
"""A view that breaks this share of a round's samples earns the whole default attack."""


@dataclass(frozen=True)
class Survivors:
    """The samples of one round."""

    region: Region
    labels: Tensor
    best: Tensor
    """The worst input so far for each."""
    round: int
    yielded: float
    """The share of its samples that the last round broke."""
    blind: bool
    """Whether there is evidence that gradients fail on this model."""


@dataclass(frozen=True)
class Contender:
    name: str
    kind: str
    propose: Callable[[Survivors], Tensor]
    everyone: bool = False
    """Whether its trial is cheap enough to give to every survivor."""


def default_attack(region: Region, effort: str) -> Any:
    return build("attack", {"name": region.attack, "effort": effort})


def continued(target: Target, batch: Survivors) -> Tensor:
    """More small steps from where the attacks stopped."""
    steps = 10 if not batch.round else 40
    return _refined(target, batch, _goal(target, batch, 0), batch.best, steps, 0.1)


def through(target: Target, exact: Target, effort: str, batch: Survivors) -> Tensor:
    """A run through another view, which the exact gradient finishes if it is sound."""
    if batch.round and (batch.yielded >= _RICH or (batch.blind and batch.round == 1)):
        attack = default_attack(batch.region, effort if batch.yielded >= _RICH else "quick")
        found: Tensor = attack.propose(target, batch.region, batch.labels)
        return found
    goal = _goal(exact, batch, None if batch.round < 2 else batch.round % 2)
    start = batch.region.random() if batch.round else batch.best
    points = _refined(target, batch, goal, start, 16 if batch.round else 8, 0.5)
    return points if batch.blind else _refined(exact, batch, goal, points, 8, 0.1)


def graduated(target: Target, layers: float, widths: tuple[float, ...], batch: Survivors) -> Tensor:
    """A run on a softened gradient, then shorter ones as the softening is taken away."""
    rough, width = target.rough, widths[max(0, batch.round - 1) % len(widths)]
    goal = _goal(rough, batch, None if batch.round < 2 else batch.round % 2)
    stages = [(width, 18, 0.6), (width / 3, 8, 0.15), (0, 10, 0.1)]
    points = batch.region.random() if batch.round else batch.best
    for share, steps, size in stages if batch.round else [(width, 6, 0.4), (0, 3, 0.1)]:
        view = replace(rough, forward=softened(rough.forward, share, layers)) if share else rough
        points = _refined(view, batch, goal, points, steps, size)
    return points


def estimated(target: Target, batch: Survivors) -> Tensor:
    """Runs on estimated gradients: to the rival that leads, and later to the next ones too."""
    groups = _GROUPS[min(batch.round, len(_GROUPS) - 1)]
    view = Estimated.of(target, batch.region, groups, blind=batch.round % 3 == 2)
    best, margins = batch.best.clone(), target.margins(batch.best, batch.labels)
    for rank in range(3 if batch.round else 1):
        goal = _goal(target, batch, rank)
        if rank and goal.rivals is None:
            break
        leap = batch.region.furthest(view.gradient(batch.best, goal)[1])
        nudged = _refined(view, batch, goal, leap if batch.round else batch.best, 3, 0.5)
        for points in (leap, nudged):
            better = (reached := target.margins(points, batch.labels)) > margins
            best[better], margins = points[better], margins.maximum(reached)
    return best


def searched(target: Target, effort: str, batch: Survivors) -> Tensor:
    """Random search from the worst inputs so far or, where gradients fail, from nothing too."""
    cold = batch.blind and batch.round % 2 and batch.round // 2 < len(_BLIND_QUERIES[effort])
    ladder, rung = (_BLIND_QUERIES[effort], batch.round // 2) if cold else (_QUERIES, batch.round)
    queries = min(ladder[min(rung, len(ladder) - 1)], _BLIND_QUERIES[effort][-1]) // target.draws
    search = build("attack", {"name": "square", "queries": queries})
    if cold:
        found: Tensor = search.propose(target, batch.region, batch.labels)
    else:
        area = max(_WARM_AREA, 2 / batch.best[0].numel())
        found = search.search(target, batch.region, batch.labels, batch.best, area)
    return found


def swept(target: Target, batch: Survivors) -> Tensor:
    """Values between the edges of the region: from the worst inputs so far, or from the clean."""
    sweep = build("attack", {"name": "sweep", **_SWEEPS[batch.round > 0]})
    # Under a shared budget, the worst input has none left for a long move of one value.
    shared = batch.region.norm.order != inf
    start = batch.region.centre if shared and batch.round < 2 else batch.best
    found: Tensor = sweep.search(target, batch.region, batch.labels, start)
    return found


def _refined(
    target: Target, batch: Survivors, goal: Goal, start: Tensor, steps: int, size: float
) -> Tensor:
    attack = default_attack(batch.region, "quick")
    found: Tensor = attack.refine(target, batch.region, goal, start, steps, size)
    return found


def _goal(target: Target, batch: Survivors, rank: int | None) -> Goal:
    """Towards any class, or the one that is `rank` places behind the leading rival."""
    scores = target.scores(batch.best)
    if rank is not None:
        rivals = target.criterion.rivals(scores, batch.labels, rank + 1)
        if rivals.shape[1]:
            return Goal(batch.labels, rivals[:, -1])
    return Goal.scaled_to(scores, batch.labels)
