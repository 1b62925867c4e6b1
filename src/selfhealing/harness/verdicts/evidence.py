"""From measurements on the training and the held-out rows to a result for each constraint."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from selfhealing.api.measurement import Measurement, Reading
from selfhealing.api.requirements import Part
from selfhealing.harness.core.stats import Interval, Share
from selfhealing.harness.verdicts.decisions import Guarantee, HeldOutEvidence, decided
from selfhealing.harness.verdicts.intervals import SumOfMeans, estimate_of
from selfhealing.harness.verdicts.results import RequirementResult


def constraint_results(
    train: Measurement | None,
    held_out: Measurement | None,
    groups: Sequence[str],
    guarantee: Guarantee,
    tolerance: float,
) -> list[RequirementResult]:
    """A value counts as within its level up to `tolerance`."""
    deciding = (held_out if guarantee.confidence else train) or train or held_out
    assert deciding is not None
    results, evidence, seen = [], [], Counter[str]()
    for at, reading in enumerate(deciding.readings):
        requirement = reading.requirement
        for index, name in enumerate(requirement.names):
            seen[name] += 1
            (first, first_over), (second, second_over) = (
                _observed(each, at, index, tolerance) for each in (train, held_out)
            )
            result = RequirementResult(
                name + (f" ({seen[name]})" if seen[name] > 1 else ""),
                requirement.level,
                first,
                second,
                multiplier=None,
                status="met",
                train_violations=first_over,
                held_out_violations=second_over,
                reason=reading.doubt,
            )
            if guarantee.confidence and held_out:
                part = held_out.part
                evidence.append(_evidence(reading, index, part, groups, guarantee, tolerance))
            else:
                result = _as_observed(result, first or second, guarantee, tolerance)
            results.append(result)
    return decided(results, evidence, guarantee.confidence or 0) if evidence else results


def _observed(
    found: Measurement | None, at: int, index: int, tolerance: float
) -> tuple[Interval | None, Share | None]:
    """A constraint's value and, if it binds every sample, the share of them over the level."""
    if found is None:
        return None, None
    reading, size = found.readings[at], len(found.part)
    if not reading.requirement.per_sample:
        estimate = estimate_of(reading, index, size)
        return (estimate.interval() if estimate else None), None
    worst, excess = float(reading.values[index]), reading.samples - reading.requirement.level
    return Interval(worst, worst, worst, size), Share.of(excess[:, index] > tolerance)


def _as_observed(
    result: RequirementResult, value: Interval | None, guarantee: Guarantee, tolerance: float
) -> RequirementResult:
    """Its status where there is nothing to infer, or no held-out rows to infer from."""
    if value is not None and value.value - result.level > tolerance and not guarantee.confidence:
        return replace(result, status="not met")
    reason = "no rows were held out" if guarantee.confidence else result.reason
    reason = "there are no rows to measure it on" if value is None else reason
    return replace(result, status="undecided" if reason else "met", reason=reason)


def _evidence(
    reading: Reading,
    index: int,
    part: Part,
    groups: Sequence[str],
    guarantee: Guarantee,
    tolerance: float,
) -> HeldOutEvidence:
    requirement, contrast = reading.requirement, reading.contrast
    if requirement.per_sample:
        over = (reading.samples[:, index] - requirement.level > tolerance).double()
        allowed = guarantee.exceptions
        return HeldOutEvidence(SumOfMeans([(1.0, over)]), allowed, allowed, len(part))
    estimate = estimate_of(reading, index, len(part))
    found = HeldOutEvidence(estimate, requirement.level + tolerance, requirement.unit, len(part))
    if contrast is None or part.groups is None:
        return found
    sizes = part.groups.bincount(minlength=len(groups))
    involved = list(requirement.groups[index]) if requirement.groups else []
    others = part.groups[contrast.peers[:, index] & ~contrast.members[:, index]]
    if contrast.ratio and len(others) and others.min() == others.max():
        involved.append(int(others[0]))  # of two groups, the other's size matters as much
    smallest = min(involved, key=lambda group: int(sizes[group]), default=None)
    if smallest is None:
        return found
    return replace(found, rows=int(sizes[smallest]), group=groups[smallest])
