"""Attacks of other kinds than the exact gradient, each as a series of rounds of growing effort.

Round 0 is the trial. The suite decides which samples a later round gets, and whether there is one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, TypeVar

from torch import Tensor

from selfhealing._internal.registry.lookup import build
from selfhealing.api.attack import Goal, Target
from selfhealing.api.threat import Region
from selfhealing.harness.evaluation.suite.estimates import Estimated
from selfhealing.harness.evaluation.suite.softening import softened

_Setting = TypeVar("_Setting")

EXACT, SOFTENED, SUBSTITUTE = "exact gradients", "softened gradients", "substitute gradients"
ESTIMATED, RANDOM = "gradients estimated from scores", "random search"
SWEPT = "sweeps of single values"
BY_SCORES = (ESTIMATED, RANDOM, SWEPT)
KINDS = (EXACT, SOFTENED, SUBSTITUTE, *BY_SCORES)

SOFTENINGS = {"first layer": (1, (0.5, 0.25, 1.0)), "all layers": (inf, (0.2, 0.5, 0.08))}
"""How many activations are softened, and by what widths in turn. A single-step training often
hides the gradient in the first layer alone, where softening the others only adds error."""
SPARSE_OPENINGS = {"all layers": (inf, 1.0), "first layer": (1, 0.5)}
"""How many activations are softened, and by what width, in the first runs under L0 or a patch."""
OPENING_PATIENCE = {"quick": 3, "standard": 12, "thorough": 20}
"""Those runs end when this many rounds in a row have broken nothing."""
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
_EARNING_SHARE = 0.2
"""A view that breaks this share of a round's samples earns the whole default attack."""


@dataclass(frozen=True)
class Survivors:
    """The samples of one round."""

    region: Region
    labels: Tensor
    best: Tensor
    """The worst input so far for each."""
    round: int
    share_broken: float
    """The share of its samples that the last round broke."""
    blind: bool
    """Whether there is evidence that gradients fail on this model."""


@dataclass(frozen=True)
class Contender:
    """One attack of another kind than the exact gradient."""

    name: str
    kind: str
    propose: Callable[[Survivors], Tensor]
    everyone: bool = False
    """Whether its trial is cheap enough to give to every survivor."""


def default_attack(region: Region, effort: str) -> Any:
    """Build the gradient attack that suits the region's shape."""
    return build("attack", {"name": region.attack, "effort": effort})


def more_steps(target: Target, batch: Survivors) -> Tensor:
    """Take more small steps from where the attacks stopped."""
    steps = 40 if batch.round else 10
    return _refined(target, batch, _goal(target, batch, 0), batch.best, steps, 0.1)


def substitute_run(target: Target, exact: Target, effort: str, batch: Survivors) -> Tensor:
    """Run through another view, and finish with the exact gradient if that is sound."""
    earned = batch.round and batch.share_broken >= _EARNING_SHARE
    if earned or (batch.blind and batch.round == 1):
        attack = default_attack(batch.region, effort if earned else "quick")
        points: Tensor = attack.propose(target, batch.region, batch.labels)
        return points
    goal = _rotating_goal(exact, batch)
    start, steps = (batch.region.random(), 16) if batch.round else (batch.best, 8)
    points = _refined(target, batch, goal, start, steps, 0.5)
    return points if batch.blind else _refined(exact, batch, goal, points, 8, 0.1)


def softened_run(
    target: Target, layers: float, widths: tuple[float, ...], batch: Survivors
) -> Tensor:
    """Run on a softened gradient, then in shorter runs as the softening is taken away."""
    rough, widest = target.rough, widths[max(0, batch.round - 1) % len(widths)]
    goal = _rotating_goal(rough, batch)
    if batch.round:
        points = batch.region.random()
        stages = [(widest, 18, 0.6), (widest / 3, 8, 0.15), (0, 10, 0.1)]
    else:
        points, stages = batch.best, [(widest, 6, 0.4), (0, 3, 0.1)]
    for width, steps, size in stages:
        view = replace(rough, forward=softened(rough.forward, width, layers)) if width else rough
        points = _refined(view, batch, goal, points, steps, size)
    return points


def opening_run(target: Target, layers: float, width: float, batch: Survivors) -> Tensor:
    """Run on a softened gradient: at any class or, in the odd rounds, at each rival in turn."""
    view = replace(target.rough, forward=softened(target.rough.forward, width, layers))
    if batch.round % 2:
        goal = _goal(target.rough, batch, batch.round // 2)
        return _refined(view, batch, goal, batch.region.centre, 6, 0.5)
    start, size = (batch.region.random(), 1.0) if batch.round else (batch.region.centre, 0.5)
    return _refined(view, batch, _goal(target.rough, batch, None), start, 16, size)


def estimated_run(target: Target, batch: Survivors) -> Tensor:
    """Run on estimated gradients: to the rival that leads, and later to the next ones too."""
    groups = _in_round(_GROUPS, batch.round)
    # Every third round ignores the model's own gradient, in case that misleads.
    view = Estimated.of(target, batch.region, groups, blind=batch.round % 3 == 2)
    best, margins = batch.best.clone(), target.margins(batch.best, batch.labels)
    for rank in range(3 if batch.round else 1):
        goal = _goal(target, batch, rank)
        if rank and goal.rivals is None:
            break
        leap = batch.region.furthest(view.gradient(batch.best, goal)[1])
        nudged = _refined(view, batch, goal, leap if batch.round else batch.best, 3, 0.5)
        for points in (leap, nudged):
            reached = target.margins(points, batch.labels)
            better = reached > margins
            best[better] = points[better]
            margins = margins.maximum(reached)
    return best


def random_search(target: Target, effort: str, batch: Survivors) -> Tensor:
    """Search at random from the worst inputs so far or, where gradients fail, from nothing too."""
    blind_queries, blind_round = _BLIND_QUERIES[effort], batch.round // 2
    from_nothing = batch.blind and batch.round % 2 == 1 and blind_round < len(blind_queries)
    queries = blind_queries[blind_round] if from_nothing else _in_round(_QUERIES, batch.round)
    queries = min(queries, blind_queries[-1]) // target.draws
    square = build("attack", {"name": "square", "queries": queries})
    if from_nothing:
        points: Tensor = square.propose(target, batch.region, batch.labels)
    else:
        area = max(_WARM_AREA, 2 / batch.best[0].numel())  # at least two values
        points = square.search(target, batch.region, batch.labels, batch.best, area)
    return points


def sweep(target: Target, batch: Survivors) -> Tensor:
    """Try values between the region's edges, from the worst inputs so far or from the clean."""
    attack = build("attack", {"name": "sweep", **_in_round(_SWEEPS, batch.round)})
    # Under a shared budget, the worst input has none left for a long move of one value.
    shared = batch.region.norm.order != inf
    start = batch.region.centre if shared and batch.round < 2 else batch.best
    points: Tensor = attack.search(target, batch.region, batch.labels, start)
    return points


def _in_round(schedule: Sequence[_Setting], number: int) -> _Setting:
    """Return a round's setting. The last one repeats."""
    return schedule[min(number, len(schedule) - 1)]


def _refined(
    target: Target, batch: Survivors, goal: Goal, start: Tensor, steps: int, size: float
) -> Tensor:
    attack = default_attack(batch.region, "quick")
    points: Tensor = attack.refine(target, batch.region, goal, start, steps, size)
    return points


def _rotating_goal(target: Target, batch: Survivors) -> Goal:
    """Aim at any class in the first two rounds, and then at the two leading rivals in turn."""
    return _goal(target, batch, None if batch.round < 2 else batch.round % 2)


def _goal(target: Target, batch: Survivors, rank: int | None) -> Goal:
    """Aim at any class, or at the one that is `rank` places behind the leading rival."""
    scores = target.scores(batch.best)
    if rank is not None:
        rivals = target.criterion.rivals(scores, batch.labels, rank + 1)
        if rivals.shape[1]:
            return Goal(batch.labels, rivals[:, -1])
    return Goal.scaled_to(scores, batch.labels)
