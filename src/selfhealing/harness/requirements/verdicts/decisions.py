"""Deciding, from rows that training never saw, whether requirements hold in the population.

The bound of the claim `constraint-samples` needs no held-out rows, but it holds for every model at
once and so is far too wide to use: with B = 1, one constraint, six weights and 4,000 rows, it is
0.12 at δ = 0.05. The trainers follow Seldonian algorithms (Thomas et al., 2019) instead. The model
is fixed before the held-out rows are read, so a bound for one model is enough, whatever its size.

- Half of the rows are held out. A table of over 40,000 rows gives 20,000, or a fifth if that is
  more.
- For an estimator, and for `train` on a table that it divides itself, the training rows fix a path
  from too strong a correction to one that only just meets the levels. The held-out rows test it in
  that order, and choose a point that passes. Other models are tested once, as they were trained.
- A rate has Clopper and Pearson's exact bound. A difference between groups combines the two groups'
  bounds with the error of the groups' shares, which is approximate.
- **Values without a limit.** No sample can bound the mean of a loss that has no limit. With the
  option `cap`, a loss counts as at most that, and the bound (Gaffke's) allows for rare values at
  the cap. Without it, the verdict states a cap of its own, which lies further out the heavier the
  tail is, and needs 100 rows. Heavy tails are then mostly undecided: give `cap` to settle them.
- `confidence=None` is for studies of the optimiser. Training then aims at the levels as stated, and
  `met` speaks only of the training rows.
- No sample can show that a per-sample requirement holds for every new row. It is met if at most 1%
  of new rows break it, and `exceptions` changes that share.
- A group with fewer than ten training rows isn't trained for, as its rate is noise. It is still
  judged.
- The model has the weights of the best epoch that stayed within the levels. If there was none, or
  only an early one, the verdict says which epoch was kept and what that cost.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, floor, inf, isfinite, log10
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from selfhealing.api.options import Number, Options
from selfhealing.harness.requirements.verdicts.intervals import FEWEST_WITHOUT_CAP, SumOfMeans
from selfhealing.harness.requirements.verdicts.results import RequirementResult


def _optional(given: Any) -> Any:
    """TOML has no None, so there `false` or `"none"` stands for it."""
    return None if given is False or given == "none" else given


Confidence = Annotated[Annotated[Number, Field(ge=0.5, lt=1)] | None, BeforeValidator(_optional)]


class Guarantee(Options):
    """What `met` claims."""

    confidence: Confidence = 0.95
    """With which all that is called met holds on new rows. With none, the training rows decide."""
    exceptions: Number = Field(default=0.01, gt=0, lt=1)
    """The share of new rows that may break a per-sample requirement: no test can show none do."""


@dataclass(frozen=True)
class HeldOutEvidence:
    """What held-out rows say about one constraint."""

    estimate: SumOfMeans | None
    level: float
    unit: float
    """The size against which a distance from the level counts as small or large."""
    rows: int
    group: str | None = None
    """The smallest group that it involves, of which `rows` is the size."""


def decided(
    results: Sequence[RequirementResult], evidence: Sequence[HeldOutEvidence], confidence: float
) -> list[RequirementResult]:
    """`results`, each as met, not met or undecided in the population.

    Hochberg's step-up procedure picks those that are met: if every upper bound at the risk
    α = 1 − confidence is within its level, all are; failing that, all but one at α/2; and so on.
    "All are met" needs no correction, since it is false only if some one bound fails. Those that
    are not met have a lower bound over their level at α shared among them all (Bonferroni).
    """
    if not results:
        return []
    count, step = len(results), -1
    within = [True] * count
    while step < count - 1 and (step < 0 or sum(within) < count - step):
        step = min(count - sum(within), count - 1)  # a smaller risk never brings more within
        risk = np.array([(1 - confidence) / (step + 1)])
        bounds = [float(e.estimate.bound(risk, True)[0]) if e.estimate else inf for e in evidence]
        within = [
            bound <= own.level and not result.reason
            for bound, own, result in zip(bounds, evidence, results, strict=True)
        ]
    found, shared = [], np.array([(1 - confidence) / count])
    for result, own, bound, met in zip(results, evidence, bounds, within, strict=True):
        if isfinite(bound) and own.estimate:
            result = replace(result, bound=bound, clipped_at=own.estimate.assumed)
        if met:
            found.append(replace(result, status="met"))
        elif own.estimate and own.estimate.bound(shared, upper=False)[0] > own.level:
            found.append(replace(result, status="not met"))
        elif result.reason:
            found.append(replace(result, status="undecided"))
        else:
            size = {"group": own.group, "rows": own.rows, "rows_needed": _rows_needed(own, bound)}
            found.append(replace(result, status="undecided", **size))  # type: ignore[arg-type]
    return found


def _rows_needed(evidence: HeldOutEvidence, bound: float) -> int:
    """The rows at which the bound, which narrows as 1/√rows, would fit below the level.

    A value at or over its level leaves no room, and is itself uncertain. So the room is taken to
    be at least half of the level, or half of the bound's present reach if that is less.
    """
    if evidence.estimate is None:
        return max(30, 2 * evidence.rows)
    known = isfinite(bound)
    reach = (bound if known else evidence.estimate.interval().high) - evidence.estimate.value
    room = max(evidence.level - evidence.estimate.value, min(evidence.unit, reach) / 2)
    needed = evidence.rows * max(1.1, (reach / room) ** 2 if room else 1)
    needed = needed if known else max(needed, FEWEST_WITHOUT_CAP)
    digit = 10 ** max(0, floor(log10(needed)) - 1)  # two figures, as it is only an estimate
    return int(ceil(needed / digit) * digit)
