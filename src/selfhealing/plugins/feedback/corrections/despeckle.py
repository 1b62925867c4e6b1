"""Replacing dead, hot and random pixels, by a switching median filter."""

from torch import Tensor
from torch.nn import functional

from selfhealing.api.correction import Corrector
from selfhealing.api.options import Plugin
from selfhealing.plugins.feedback.corrections.measures import ramp

_KEPT, _REPLACED = 0.08, 0.2
"""A value this near its neighbours' median is kept, and one this far from it is replaced whole."""
_SPARSE = (2.3, 2.9)
"""The filter sets in between these values of `_peakedness`. Noise on every pixel has less, and is
left to the network, which does worse on what a median leaves of it."""


class Despeckle(Plugin):
    """Moves each value that is far from the median of its 3 × 3 neighbourhood to that median."""

    def corrector(self, channels: int, statistics: int) -> Corrector:
        return _Despeckle()


class _Despeckle(Corrector):
    def forward(self, pictures: Tensor, errors: Tensor) -> Tensor:
        gap = median(pictures) - pictures
        sparseness = ramp(_peakedness(gap), *_SPARSE)
        once = pictures + sparseness * gap * ramp(gap.abs(), _KEPT, _REPLACED)
        # Again, for outliers that lay so close together that they spoiled the first median.
        gap = median(once) - once
        return once + sparseness * gap * ramp(gap.abs(), _KEPT, _REPLACED)


def _peakedness(gap: Tensor) -> Tensor:
    """Return each picture's root mean square gap over its geometric mean.

    Gaps of exactly 0 don't count, since dithering and coarse rounding make many without outliers.
    """
    sizes, counts = gap.abs() + 0.01, (gap.abs() > 1e-3).to(gap.dtype)
    weights = counts / counts.sum((1, 2, 3), keepdim=True).clamp(min=1)
    mean_square, mean_log = (
        (weights * x).sum((1, 2, 3), keepdim=True) for x in (sizes**2, sizes.log())
    )
    return (mean_square + 1e-8).sqrt() / mean_log.exp()


def median(pictures: Tensor) -> Tensor:
    """Return the median of each 3 × 3 neighbourhood, from those of its sorted columns."""
    padded = functional.pad(pictures, [1] * 4, mode="replicate")
    above, middle, below = padded[:, :, :-2], padded[:, :, 1:-1], padded[:, :, 2:]
    lows, middles, highs = (
        (column[..., :-2], column[..., 1:-1], column[..., 2:])
        for column in _sorted(above, middle, below)
    )
    highest_low = lows[0].maximum(lows[1]).maximum(lows[2])
    lowest_high = highs[0].minimum(highs[1]).minimum(highs[2])
    return _sorted(highest_low, _sorted(*middles)[1], lowest_high)[1]


def _sorted(first: Tensor, second: Tensor, third: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = first.minimum(second), first.maximum(second)
    return low.minimum(third), low.maximum(high.minimum(third)), high.maximum(third)
