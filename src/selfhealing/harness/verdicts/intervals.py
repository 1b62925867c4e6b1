"""The 95% intervals of requirements' values."""

from math import floor, hypot, log10

from torch import Tensor

from selfhealing.api.measurement import Reading
from selfhealing.harness.stats import Interval, Share


def mean_interval(values: Tensor) -> Interval:
    """Wilson's interval for outcomes of 0 or 1, and otherwise Student's."""
    binary = ((values == 0) | (values == 1)).all()
    return Interval(**vars(Share.of(values))) if binary else Interval.of_mean(values)


def contrast_interval(own: Tensor, others: Tensor, sign: float) -> Interval:
    """A group's mean less everyone's is a multiple of its mean less the others'.

    Those two are independent, and Newcombe's method combines their intervals.
    """
    if not len(others):
        return Interval(0.0, 0.0, 0.0, len(own))
    first, second = map(mean_interval, (own, others)[:: int(sign)])
    gap, share = first.value - second.value, len(others) / (len(own) + len(others))
    below = hypot(first.value - first.low, second.high - second.value)
    above = hypot(first.high - first.value, second.value - second.low)
    return Interval(share * gap, share * (gap - below), share * (gap + above), len(own))


def reading_interval(reading: Reading, index: int, size: int) -> Interval | None:
    """None for a group that has no samples here. A maximum has no interval."""
    column, value = reading.samples[:, index], float(reading.values[index])
    if reading.whole is not None or reading.requirement.per_sample:
        finite, half = column[column.isfinite()], 0.0
        if reading.whole is not None and len(finite) > 1:
            half = Interval.of_mean(finite - finite.mean()).high
        return Interval(value, value - half, value + half, size)
    if (contrast := reading.contrast) is None:
        return mean_interval(column)
    own, peers = contrast.members[:, index], contrast.peers[:, index]
    sign = float(contrast.signs[index])
    return contrast_interval(column[own], column[peers & ~own], sign) if own.any() else None


def shown(interval: Interval) -> str:
    """Its three numbers with the same decimals, or the value alone if it is exact."""
    size = max(abs(interval.low), abs(interval.high))
    form = f".{max(0, 2 - floor(log10(size)))}f" if 1e-4 < size < 1e6 else ".3g"
    ends = f" [{interval.low:{form}}, {interval.high:{form}}]" * (interval.low != interval.high)
    return f"{interval.value:{form}}{ends}"
