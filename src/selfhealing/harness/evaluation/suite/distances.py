"""Each sample's least perturbation, from which accuracy at every budget follows.

`curve=True` adds `fmn`, which finds each sample's least perturbation. The suite then attacks each
sample half a percent below that distance, and bisects wherever it succeeds, so the curve holds for
models without a gradient too. `result.curve(budgets)` gives the accuracy at any budget. `fmn` and
`autoattack` need Linf, L2 or L1, one label per sample, and no target.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from selfhealing.api.attack import MinimumNorm
from selfhealing.harness.evaluation.judge import guarded
from selfhealing.harness.evaluation.proposals import validate_proposals
from selfhealing.harness.evaluation.suite.default_suite import Suite, attack_name
from selfhealing.harness.evaluation.trees.cuts import Inexact
from selfhealing.harness.evaluation.trees.exact import TreeSolver

_JUST_BELOW = 0.995
"""A distance is settled once the suite fails at this share of it."""
_MOST_ROUNDS, _HALVINGS = 16, 14
_GROWTH, _MOST_GROWN = 3, 3**5
"""While no example is known, each budget is this many times the last, up to that many in all."""


class Nearest:
    """The closest inputs found so far that fool the model. Those within the threat are judged."""

    def __init__(self, suite: Suite) -> None:
        self.suite, self.judge, self.region = suite, suite.judge, suite.region
        self.distances = torch.full_like(self.region.radius, torch.inf)
        self.rows = (self.judge.clean.right >= 0.5).nonzero()[:, 0]

    def minimise(self, attack: MinimumNorm) -> None:
        """Run a minimum-norm attack, without a budget, through each view that may help."""
        survey, name = self.suite.survey, attack_name(attack)
        part, labels = self.region[self.rows], self.judge.labels[self.rows]
        for view in survey.views if len(self.rows) else ():
            if view.always or not survey.sound:
                points = guarded(name, partial(attack.nearest, view.target, part, labels))
                unlimited = replace(part, radius=part.radius + torch.inf)
                self._keep(name, self.rows, validate_proposals(name, unlimited, points))

    def confirm(self, solver: TreeSolver | None) -> None:
        """Search just below each distance, and bisect where that still breaks the sample.

        A minimum-norm attack needs a true gradient, and the suite, or `solver`, doesn't.
        """
        judge, radius, suite = self.judge, self.region.radius, self.suite
        broken = judge.right < 0.5
        beaten = (broken & (self.distances > radius))[self.rows].any()
        effort = suite.effort if beaten or not suite.survey.sound else "quick"
        rows = self.rows[broken[self.rows]]
        self._shrink(rows, judge.points[rows])
        safe = radius.where(~broken, 0)
        for number in range(_MOST_ROUNDS):
            unknown, below = self.distances.isinf(), _JUST_BELOW * self.distances
            unsettled = torch.where(unknown, safe < _MOST_GROWN * radius, safe < below)
            if not len(rows := self.rows[unsettled[self.rows]]):
                return
            closer = (safe + below) / 2 if number % 2 else below
            tried = torch.where(unknown, _GROWTH * safe.maximum(radius), closer)[rows]
            region = replace(self.region[rows], radius=tried)
            side_judge = judge.apart(rows, judge.labels[rows])
            decided = False
            with suppress(Inexact):  # the wider region may have splits that can't be followed
                decided = bool(solver and solver.run(side_judge, region).finished.all())
            if not decided:
                replace(suite, judge=side_judge, region=region, effort=effort).run()
            fell = side_judge.right < 0.5
            self._shrink(rows[fell], side_judge.points[fell])
            safe[rows] = safe[rows].where(fell, tried)

    def _shrink(self, rows: Tensor, points: Tensor) -> None:
        """Keep the fooling `points`, each pulled in as far as it goes on fooling the model."""
        if not len(rows):
            return
        region, labels = self.region[rows], self.judge.labels[rows]
        high = region.distance(points)
        low = torch.zeros_like(high)
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            pulled = replace(region, radius=middle).project(points)
            fooled = self.judge.outcome(pulled, labels).right < 0.5
            points[fooled] = pulled[fooled]
            low, high = low.where(fooled, middle), middle.where(fooled, high)
        self._keep("bisection", rows, points)

    def _keep(self, source: str, rows: Tensor, points: Tensor) -> None:
        """Note the distances of `points` that fool the model, and submit those in the region."""
        part, judge = self.region[rows], self.judge
        distance = part.distance(points)
        fooled = judge.outcome(points, judge.labels[rows]).right < 0.5
        self.distances[rows] = self.distances[rows].minimum(distance.where(fooled, torch.inf))
        if (inside := fooled & (distance <= part.radius)).any():
            judge.submit(source, rows[inside], points[inside])
