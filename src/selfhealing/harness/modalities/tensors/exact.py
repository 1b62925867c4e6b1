"""Exact robustness of tree ensembles: for each sample, an example or a proof that there is none.

Under Linf and limits by column, each sample becomes a mixed-integer program over the leaves that it
can reach (Kantchelian et al., 2016), which SciPy's `milp` solves. The estimator itself judges every
example. So `certified` equals `robust`, and targets and `curve=True` are solved the same way.

These are solved:

- scikit-learn: Decision trees, random forests, extra trees, bagged trees, both kinds of gradient
  boosting, and `AdaBoostClassifier`.
- XGBoost, LightGBM: Classifiers, regressors and `Booster`s, with their own categorical splits.
- Before them in a `Pipeline`: `ColumnTransformer`, the four linear scalers, `Binarizer`,
  `SimpleImputer`, and one-hot or ordinal encoders on a DataFrame.

Each library's own rounding to float32, its strict or loose comparison and its rule for missing
values are followed. The trees that were read must give the estimator's scores on your rows and on
random points near them. Where they don't, as for a regressor with a log link, or under another norm
or step, the trees are searched like any function. Then `certified` is `None`, and the diagnostic
`not-exact` says why. Linear leaves, and a missing value other than NaN, also lead to a search.

A sample gets 2, 20 or 300 seconds, by `effort`. One that runs out of time is attacked by search. If
it survives, it counts as robust but not as certified, and `undecided-samples` names its row. With
more than 1% of those, the result is untrusted.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic

import numpy as np
import torch
from torch import nn

from selfhealing._models.estimators import Estimator
from selfhealing._models.trees import Array, Forest, forest_of
from selfhealing.api.criterion import Targeted
from selfhealing.api.modality import Evidence, Finding
from selfhealing.api.region import Region
from selfhealing.api.tasks import Amounts
from selfhealing.harness.evaluation.judge import Judge
from selfhealing.harness.modalities.tensors.cuts import Cuts, Inexact
from selfhealing.harness.modalities.tensors.programs import Program

SECONDS = {"quick": 2.0, "standard": 20.0, "thorough": 300.0}
"""For each sample."""
_INFEASIBLE, _ANY_GAP, _SMALL_GAP = 2, 1e9, 1e-6
_AGREEMENT = 1e-4
"""The trees' sum may be this share of its size off the library's, which may add in float32."""


@dataclass(frozen=True)
class TreeSolver:
    model: Estimator
    forest: Forest
    base: Array
    """What the model adds to its trees' sum."""
    slack: float
    """Rounding may decide a margin that is this near to 0, so the model itself is asked there."""
    seconds: float

    @classmethod
    def of(
        cls, model: nn.Module, region: Region, effort: str, evidence: Evidence
    ) -> "TreeSolver | None":
        """None for other models. Where trees can't be solved, `evidence` is told why."""
        if not isinstance(model, Estimator):
            return None
        if (forest := forest_of(model.last, model.classes and len(model.classes))) is None:  # type: ignore[arg-type]
            return None
        try:
            if region.norm.order != np.inf:
                raise Inexact("the solver takes only linf and limits by column")
            points = torch.cat([region.centre, region.random()])
            sums = forest.sums(Cuts(model, forest, region).matrix(points))
            rest = model(points).numpy().reshape(len(points), -1) - sums
            rest -= rest[:, :1] if model.classes else 0  # only the classes' differences count
            base, size = np.median(rest, 0), np.abs(sums).max() + np.abs(rest).max()
            if not (error := np.abs(rest - base).max()) <= _AGREEMENT * size:
                raise Inexact("its scores aren't the plain sum of its trees")
        except Inexact as cause:
            message = f"These trees were searched and not solved, as {cause}."
            evidence.findings.append(Finding("not-exact", message))
            return None
        return cls(model, forest, base, 8 * error + 1e-9 * size, SECONDS[effort])

    def run(self, judge: Judge, region: Region) -> torch.Tensor:
        """Submit the examples, and say which samples are proven to have none."""
        cuts, amounts = Cuts(self.model, self.forest, region), isinstance(judge.criterion, Amounts)
        arrays = [each.numpy() for each in (region.centre, *region.corners)]
        values, proven = cuts.matrix(region.centre), torch.zeros(len(region), dtype=torch.bool)
        for row in (judge.everyone if amounts else judge.alive).tolist():
            program = Program(cuts, arrays[0][row], arrays[1][row], arrays[2][row], values[row])
            ways, deadline = list(self._ways_to_fail(judge, row)), monotonic() + self.seconds
            ways.sort(key=lambda way: -(program.most(way[0]) - way[1]).min())
            settled = [self._settle(program, judge, row, *way, deadline) for way in ways]
            proven[row] = all(settled) and bool(judge.right[row])
            for weights, least in ways if amounts else ():
                self._raise_error(program, judge, row, weights, least, deadline)
        return proven

    def _ways_to_fail(self, judge: Judge, row: int) -> Iterator[tuple[Array, Array]]:
        """The model may be wrong where, for one of these, weights @ the trees' sum ≥ least."""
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
        """Whether an example was found or ruled out in time."""
        least, gap = least - self.slack, _ANY_GAP
        if (vote := self.forest.unit) and np.isin(program.gains(weights), [-vote, 0, vote]).all():
            # Whole votes add up exactly, and a tie goes to the first class.
            least = vote * np.where(weights.argmax(1) < weights.argmin(1), -0.5, 0.5)
        while judge.right[row] and (program.most(weights) >= least).all():
            if (seconds := deadline - monotonic()) <= 0:
                return False
            if (found := program.solve(weights, least, gap, seconds)).x is None:
                return bool(found.status == _INFEASIBLE)
            _submit(judge, row, program.point(found.x))
            if judge.right[row]:
                program.exclude(found.x)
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
    ) -> None:
        least = least + float(judge.margins[row]) + self.slack
        if (seconds := deadline - monotonic()) <= 0 or (program.most(weights) < least).any():
            return
        if (found := program.solve(weights, least, _SMALL_GAP, seconds)).x is not None:
            _submit(judge, row, program.point(found.x))


def _submit(judge: Judge, row: int, point: Array) -> None:
    judge.submit("solver", torch.tensor([row]), torch.from_numpy(point[None]))
