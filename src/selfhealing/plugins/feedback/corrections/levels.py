"""Stretching the contrast of a flat, dark or veiled picture."""

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing.api.correction import Corrector
from selfhealing.api.options import Plugin
from selfhealing.plugins.feedback.corrections.measures import deviation

_CELL = 16
"""What is coarser than this many pixels counts as lighting or a veil, and the rest as detail."""
_USUAL = 0.4
"""A picture is stretched up to the contrast that this share of the clean ones stays below."""
_MOST_GAIN = 30.0
"""Beyond this, the steps between 8-bit values would be all that is left to see."""


class Levels(Plugin):
    """Raises detail and coarse contrast, each on its own, to those of a usual clean picture."""

    def corrector(self, channels: int, statistics: int) -> Corrector:
        return _Levels()


class _Levels(Corrector):
    usual: Tensor
    """The deviation of the detail and of the coarse part, and the mean, in clean pictures."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("usual", torch.zeros(3))

    def fit(self, clean: Tensor) -> None:
        _, coarse, detail = _parts(clean.float())
        deviations = [deviation(part).quantile(_USUAL) for part in (detail, coarse)]
        self.usual.copy_(torch.stack([*deviations, clean.float().mean()]))

    def forward(self, pictures: Tensor, errors: Tensor) -> Tensor:
        mean, coarse, detail = _parts(pictures)
        detail_gain = (self.usual[0] / deviation(detail)).clamp(1.0, _MOST_GAIN)
        coarse_gain = (self.usual[1] / deviation(coarse)).clamp(min=1).minimum(detail_gain)
        # The more a picture is stretched, the more room it needs on both sides of its mean.
        shift = (self.usual[2] - mean.mean(1, keepdim=True)) * (1 - 1 / detail_gain)
        return mean + shift + coarse_gain * coarse + detail_gain * detail


def _parts(pictures: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split pictures into each channel's mean, a coarse part and the detail."""
    mean = pictures.mean((2, 3), keepdim=True)
    centred = pictures - mean
    cells = functional.avg_pool2d(centred, _CELL, ceil_mode=True)
    coarse = functional.interpolate(cells, pictures.shape[2:], mode="bilinear")
    return mean, coarse, centred - coarse
