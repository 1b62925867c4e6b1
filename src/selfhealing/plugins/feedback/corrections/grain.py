"""Fine grain over a damaged picture.

What is restored is smoother than any photograph, and models take smoothness for a feature. A little
grain brings their states nearer to those on clean pictures, though it takes the pixels further.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing.api.correction import Corrector
from selfhealing.api.options import Plugin

_SIDE = 101
"""The pattern repeats after this many pixels, a prime, so that it meets no stride of a model."""
_FIRST_AMOUNTS = (0.02, 0.005, 0.007)
"""The deviations of the fine grey, the coarse grey and the coloured grain, before training."""
_HIDDEN, _SPEED = 32, 3.0
"""The second scales the logarithms of the amounts, so that few steps can move them far."""
_CLEAN_ERROR, _DAMAGED_ERROR = 0.45, 0.65
"""The grain sets in between these root mean square errors. Most clean pictures have about 0.4."""


class Grain(Plugin):
    """Adds a fixed random pattern, in amounts that are learned from the model's states."""

    def corrector(self, channels: int, statistics: int) -> Corrector:
        return _Grain(channels, statistics)


class _Grain(Corrector):
    restores_pixels: ClassVar[bool] = False
    patterns: Tensor
    """(kinds, channels, side, side), at the first amounts."""

    def __init__(self, channels: int, statistics: int) -> None:
        super().__init__()
        last = nn.Linear(_HIDDEN, len(_FIRST_AMOUNTS))
        for weight in last.parameters():
            nn.init.zeros_(weight)
        self.amounts = nn.Sequential(nn.Linear(statistics, _HIDDEN), nn.SiLU(), last)
        fine, coloured = torch.randn(1, _SIDE, _SIDE), torch.randn(channels, _SIDE, _SIDE)
        coarse = 3 * functional.avg_pool2d(torch.randn(1, _SIDE + 2, _SIDE + 2), 3, 1)
        patterns = torch.stack([part.expand_as(coloured) for part in (fine, coarse, coloured)])
        self.register_buffer("patterns", patterns * torch.tensor(_FIRST_AMOUNTS).view(-1, 1, 1, 1))

    def forward(self, pictures: Tensor, errors: Tensor) -> Tensor:
        size = (errors.square().mean(1, keepdim=True) + 1e-6).sqrt()
        onset = ((size - _CLEAN_ERROR) / (_DAMAGED_ERROR - _CLEAN_ERROR)).clamp(0, 1)
        amounts = onset * (_SPEED * self.amounts(errors)).clamp(max=2).exp()
        grain: Tensor = (amounts[..., None, None, None] * self.patterns).sum(1)
        for axis in (2, 3):
            places = torch.arange(pictures.shape[axis], device=pictures.device) % _SIDE
            grain = grain.index_select(axis, places)
        return pictures + grain
