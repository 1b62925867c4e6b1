"""Fine grain over a restored picture.

What is restored is smoother than any photograph, and some models take smoothness for a feature. A
little grain brings their states nearer to the clean ones, though it takes the pixels further.
"""

import torch
from torch import Tensor

from selfhealing.api.correction import Corrector
from selfhealing.api.options import Plugin

_SIDE = 101
"""The pattern repeats after this many pixels, a prime, so that it meets no stride of a model."""
_DEVIATION = 0.035


class Grain(Plugin):
    """Adds a fixed pattern of grey noise."""

    def corrector(self, channels: int, statistics: int) -> Corrector:
        return _Grain()


class _Grain(Corrector):
    pattern: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("pattern", _DEVIATION * torch.randn(_SIDE, _SIDE))

    def forward(self, pictures: Tensor, errors: Tensor) -> Tensor:
        grain = self.pattern
        for axis, size in enumerate(pictures.shape[2:]):
            grain = grain.index_select(axis, torch.arange(size, device=grain.device) % _SIDE)
        return pictures + grain
