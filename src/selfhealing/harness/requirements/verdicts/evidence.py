"""From measurements on the training and the held-out rows to a result for each constraint."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from selfhealing.api.measurement import Measurement, Reading
from selfhealing.api.requirements import Part, Task
from selfhealing.harness.core.stats import Interval, Share
from selfhealing.harness.requirements.verdicts.decisions import Guarantee, HeldOutEvidence, decided
from selfhealing.harness.requirements.verdicts.intervals import SumOfMeans, estimates_of
from selfhealing.harness.requirements.verdicts.means import Mean
from selfhealing.harness.requirements.verdicts.results import RequirementResult


class _Observed(NamedTuple):
    """One constraint on one part."""

    value: Interval | None = None
    estimate: SumOfMeans | None = None
    """Of its mean or, if it binds every sample, of the share that is over the level."""
    over: Share | None = None


def constraint_results(
    train: Measurement | None,
    held_out: Measurement | None,
    task: Task,
    guarantee: Guarantee,
    tolerance: float,
    weights: Tensor | None = None,
) -> list[RequirementResult]:
    """A value counts as within its level up to `tolerance`. `weights` are the held-out rows'."""
    deciding = (held_out if guarantee.confidence else train) or train or held_out
    assert deciding is not None
    results, evidence, seen = [], [], Counter[str]()
    for at, reading in enumerate(deciding.readings):
        requirement, nothing = reading.requirement, [_Observed()] * len(reading.requirement.names)
        for name, first, second, smallest in zip(
            requirement.names,
            _observed(train, at, tolerance, None) if train else nothing,
            _observed(held_out, at, tolerance, weights) if held_out else nothing,
            _smallest_groups(reading, deciding.part, task),
            strict=True,
        ):
            seen[name] += 1
            result = RequirementResult(
                name + (f" ({seen[name]})" if seen[name] > 1 else ""),
                requirement.level,
                first.value,
                second.value,
                multiplier=None,
                status="met",
                train_violations=first.over,
                held_out_violations=second.over,
                reason=reading.doubt or task.doubt,
            )
            level, unit = requirement.level + tolerance, requirement.unit
            if requirement.per_sample:
                level = unit = guarantee.exceptions
            if guarantee.confidence and held_out:
                evidence.append(HeldOutEvidence(second.estimate, level, unit, *smallest))
            else:
                result = _as_observed(result, first.value or second.value, guarantee, tolerance)
            results.append(result)
    return decided(results, evidence, guarantee.confidence or 0) if evidence else results


def _observed(
    found: Measurement, at: int, tolerance: float, weights: Tensor | None
) -> Iterator[_Observed]:
    reading, size = found.readings[at], len(found.part)
    if not reading.requirement.per_sample:
        for estimate in estimates_of(reading, size, weights):
            yield _Observed(estimate.interval() if estimate else None, estimate)
        return
    for worst, column in zip(reading.values.tolist(), reading.samples.T, strict=True):
        over = column - reading.requirement.level > tolerance
        share = SumOfMeans([(1.0, Mean.of(over.double()))])
        yield _Observed(Interval(worst, worst, worst, size), share, Share.of(over))


def _as_observed(
    result: RequirementResult, value: Interval | None, guarantee: Guarantee, tolerance: float
) -> RequirementResult:
    """Its status where there is nothing to infer, or no held-out rows to infer from."""
    if value is not None and value.value - result.level > tolerance and not guarantee.confidence:
        return replace(result, status="not met")
    reason = "no rows were held out" if guarantee.confidence else result.reason
    reason = "there are no rows to measure it on" if value is None else reason
    return replace(result, status="undecided" if reason else "met", reason=reason)


def _smallest_groups(reading: Reading, part: Part, task: Task) -> Iterator[tuple[int, str | None]]:
    """For each constraint, the rows and the name of the smallest group that it involves."""
    requirement, contrast = reading.requirement, reading.contrast
    if contrast is None or part.groups is None or not requirement.groups:
        yield from [(len(part), None)] * len(requirement.names)
        return
    count, strata = len(task.groups), part.strata if requirement.strata else None
    places = part.groups if strata is None else part.groups + count * strata
    sizes = places.bincount(minlength=count * max(1, len(task.strata))).tolist()
    owners = torch.full((len(contrast.sizes),), -1).scatter_(0, contrast.cell_of, part.groups)
    for at, involved in enumerate(map(list, requirement.groups)):
        others = owners[contrast.peers[:, at] & ~contrast.members[:, at] & (owners >= 0)].unique()
        if contrast.ratio and len(others) == 1:
            involved.append(int(others))  # of two groups, the other's size matters as much
        stratum = requirement.strata[at] if requirement.strata else 0
        rows, group = min((sizes[each + count * stratum], each) for each in involved)
        yield (
            rows,
            task.groups[group] + (f" in {task.strata[stratum]}" if requirement.strata else ""),
        )
