"""Replacing dead, hot and random pixels, by a switching median filter."""

from torch import Tensor
from torch.nn import functional

from selfhealing.api.correction import Corrector
from selfhealing.api.options import Plugin

_KEPT, _REPLACED = 0.08, 0.2
"""A value this near its neighbours' median is kept, and one this far from it is replaced whole."""
_ROUNDS = 2
"""The second removes outliers that lay so close together that they spoiled the first median."""


class Despeckle(Plugin):
    """Moves each value that is far from the median of its 3 × 3 neighbourhood to that median."""

    def corrector(self, channels: int, statistics: int) -> Corrector:
        return _Despeckle()


class _Despeckle(Corrector):
    def forward(self, pictures: Tensor, errors: Tensor) -> Tensor:
        for _ in range(_ROUNDS):
            gap = median(pictures) - pictures
            pictures = pictures + gap * ((gap.abs() - _KEPT) / (_REPLACED - _KEPT)).clamp(0, 1)
        return pictures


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
