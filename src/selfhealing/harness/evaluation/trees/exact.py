"""Exact robustness of tree ensembles: for each sample, an example or a proof that there is none.

Under Linf and limits by column, each sample becomes a mixed-integer program over the leaves that it
can reach (Kantchelian et al., 2016), which SciPy's `milp` solves. The estimator itself judges every
example, and the solver must find none both with its presolve and without. So `certified` equals
`robust`, and targets and `curve=True` are solved the same way.

These are solved:

- scikit-learn: Decision trees, random forests, extra trees, bagged trees, both kinds of gradient
  boosting, and `AdaBoostClassifier`.
- XGBoost, LightGBM: Classifiers, regressors and `Booster`s, with their own categorical splits.
- Before them in a `Pipeline`: `ColumnTransformer`, the four linear scalers, `Binarizer`,
  `SimpleImputer`, and one-hot or ordinal encoders on a DataFrame.

Each library's own rounding to float32, its strict or loose comparison and its rule for missing
values are followed. So where a number counts as missing, as a 0 does that reaches XGBoost in a
sparse matrix, a value may reach that number and leave it.

No proof is believed until the estimator is seen to give the scores and the answers of the solver's
model: on your rows, on random points near them, at each region's corners and zeros, and on both
sides of every threshold and in every category that a proof has met. Where it doesn't, as for a
regressor with a log link, or under another norm or step, the trees are searched like any function.
Then `certified` is `None`, and the diagnostic `not-exact` says why. So it is for a classifier with
an objective whose rule for choosing a class is unknown here. Linear leaves also lead to a search.

A sample gets 2, 20 or 300 seconds, by `effort`. One that runs out of time, or on which the solver
fails, is attacked by search, and `undecided-samples` names its row. If it survives, it counts as
robust but not as certified. With more than 1% of those, the result is untrusted. A regressor's
sample is also searched and named if its worst error wasn't proven in that time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic

import numpy as np
import torch
from torch import Tensor, nn

from selfhealing._internal.models.estimators import Estimator
from selfhealing._internal.models.trees import Array, forest_of
from selfhealing.api.modality import Finding
from selfhealing.api.region import Region
from selfhealing.api.tasks import Amounts, Classes, Targeted
from selfhealing.harness.evaluation.judge import Judge
from selfhealing.harness.evaluation.trees.cuts import Cuts, Inexact
from selfhealing.harness.evaluation.trees.programs import Program, is_infeasible
from selfhealing.harness.evaluation.trees.witnesses import Witnesses

SECONDS = {"quick": 2.0, "standard": 20.0, "thorough": 300.0}
"""For each sample."""
_ANY_GAP, _SMALL_GAP = 1e9, 1e-6
"""How far from the optimum the solver may stop: at its first solution, or at the best."""
_AGREEMENT = 1e-4
"""The trees' sum may be this share of its size off the library's, which may add in float32."""


def not_exact(cause: Inexact) -> Finding:
    """Return the finding that says why the trees weren't solved."""
    return Finding("not-exact", f"These trees were searched and not solved, as {cause}.")


@dataclass(frozen=True)
class Solved:
    """What the solver established about each sample."""

    proven: Tensor
    """Whether it has no example."""
    finished: Tensor
    """Whether it has an example or a proof and, for a regressor, a proven worst error."""


@dataclass(frozen=True)
class TreeSolver:
    """Solves one tree ensemble, sample by sample."""

    model: Estimator
    region: Region
    cuts: Cuts
    base: Array
    """What the model adds to its trees' sum."""
    slack: float
    """Rounding may decide a margin that is this near to 0, so the model itself is asked there."""
    seconds: float

    @classmethod
    def of(cls, model: nn.Module, region: Region, effort: str) -> "TreeSolver | None":
        """Return None for other models than trees. Raises `Inexact` if trees can't be solved."""
        if not isinstance(model, Estimator):
            return None
        classes = len(model.classes) if model.classes else None
        if (forest := forest_of(model.last, classes, model.features(region.centre[:2]))) is None:
            return None
        if region.norm.order != np.inf:
            raise Inexact("the solver takes only linf and limits by column")
        if model.level is None:
            raise Inexact("it isn't known how its objective turns a score into a class")
        cuts, points = Cuts(model, forest, region), torch.cat([region.centre, region.random()])
        sums = forest.sums(cuts.matrix(points))
        rest = _remainder(model, points, sums)
        base, size = np.median(rest, 0), np.abs(sums).max() + np.abs(rest).max()
        if not (error := np.abs(rest - base).max()) <= _AGREEMENT * size:
            raise Inexact("its scores aren't the plain sum of its trees")
        return cls(model, region, cuts, base, 8 * error + forest.rounding * size, SECONDS[effort])

    def run(self, judge: Judge, region: Region) -> Solved:
        """Submit the examples. Raises `Inexact` if a proof rests on a wrong model of the trees."""
        if type(judge.criterion) not in (Classes, Targeted, Amounts):
            raise Inexact("the solver knows only the tasks classes and amounts")
        cuts = self.cuts if region is self.region else Cuts(self.model, self.cuts.forest, region)
        amounts, witnesses = isinstance(judge.criterion, Amounts), Witnesses(cuts, self._agrees)
        centre, low, high = (points.numpy() for points in (region.centre, *region.corners))
        values, proven = cuts.matrix(region.centre), torch.zeros(len(region), dtype=torch.bool)
        finished = torch.ones_like(proven)
        for row in (judge.everyone if amounts else judge.alive).tolist():
            program = Program(cuts, centre[row], low[row], high[row], values[row])
            ways, deadline = list(self._ways_to_fail(judge, row)), monotonic() + self.seconds
            # The way with the most room to fail comes first.
            ways.sort(key=lambda way: -(program.most(way[0]) - way[1]).min())
            settled = [self._settle(program, judge, row, *way, deadline) for way in ways]
            proven[row] = all(settled) and bool(judge.right[row])
            finished[row] = all(settled) or not judge.right[row]
            if amounts:
                for way in ways:
                    finished[row] &= self._raise_error(program, judge, row, *way, deadline)
            if proven[row] or (amounts and finished[row]):
                witnesses.add(program)
        witnesses.check()
        return Solved(proven, finished)

    def _agrees(self, points: Array, sums: Array) -> bool:
        """Say whether the estimator has the scores of `sums`, which vouch for its answers too."""
        rest = _remainder(self.model, torch.from_numpy(points), sums)
        return bool(np.abs(rest - self.base).max() <= self.slack)

    def _ways_to_fail(self, judge: Judge, row: int) -> Iterator[tuple[Array, Array]]:
        """Yield each (weights, least) for which weights @ the trees' sum ≥ least may be wrong."""
        label, unit = judge.labels[row].numpy(), np.eye(len(self.base))
        if isinstance(judge.criterion, Amounts):
            for weights in (*unit[:, None], *-unit[:, None]):
                yield weights, weights @ (label[:-1] - self.base) + label[-1]
            return
        leads = np.delete(unit - unit[label], label, 0)
        for weights in [-leads] if isinstance(judge.criterion, Targeted) else leads[:, None]:
            yield weights, -weights @ self.base

    def _settle(
        self,
        program: Program,
        judge: Judge,
        row: int,
        weights: Array,
        least: Array,
        deadline: float,
    ) -> bool:
        """Look for an example, and say whether one was found or ruled out in time."""
        least, gap = least - self.slack, _ANY_GAP
        if (vote := self.cuts.forest.unit) and _whole_votes(program, weights, vote):
            # Whole votes add up exactly, and a tie goes to the first class.
            least = vote * np.where(weights.argmax(1) < weights.argmin(1), -0.5, 0.5)
        while judge.right[row] and (program.most(weights) >= least).all():
            if (seconds := deadline - monotonic()) <= 0:
                return False
            if (solution := program.solve(weights, least, gap, seconds)).x is None:
                return is_infeasible(solution)
            _submit(judge, row, program.point(solution.x))
            if judge.right[row]:
                program.exclude(solution.x)
                gap = _SMALL_GAP
        return True

    def _raise_error(
        self,
        program: Program,
        judge: Judge,
        row: int,
        weights: Array,
        least: Array,
        deadline: float,
    ) -> bool:
        """Submit the largest error in this direction, and say whether it is proven the largest."""
        least = least + float(judge.margins[row]) + self.slack
        if (program.most(weights) < least).any():
            return True
        if (seconds := deadline - monotonic()) <= 0:
            return False
        if (solution := program.solve(weights, least, _SMALL_GAP, seconds)).x is not None:
            _submit(judge, row, program.point(solution.x))
        return bool(solution.success) or is_infeasible(solution)


def _remainder(model: Estimator, points: Tensor, sums: Array) -> Array:
    """Return the estimator's scores less `sums`. Of classes, only the differences count."""
    rest: Array = model(points).numpy().reshape(len(points), -1) - sums
    return rest - rest[:, :1] if model.classes else rest


def _whole_votes(program: Program, weights: Array, vote: float) -> bool:
    """Say whether each leaf gives the compared classes a whole vote, none, or half to each."""
    shares = program.cuts.forest.value[program.leaves][:, weights.any(0)]
    exact = np.isin(shares, [0, vote / 2, vote]).all()
    return bool(exact and np.isin(program.gains(weights), [-vote, 0, vote]).all())


def _submit(judge: Judge, row: int, point: Array) -> None:
    judge.submit("solver", torch.tensor([row]), torch.from_numpy(point[None]))
