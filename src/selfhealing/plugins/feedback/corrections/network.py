"""A small learned network that removes noise, outliers, blocks and what deconvolution leaves.

The picture's errors set the gains of a median filter and of four frequency bands, which are quickly
learned. They also set a gain and a threshold for each channel of a U-Net, which adds local repairs.
"""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.torch.precision import without_autocast
from selfhealing.api.correction import Corrector
from selfhealing.api.options import Plugin
from selfhealing.plugins.feedback.corrections.despeckle import median
from selfhealing.plugins.feedback.detail import at_least

_HIDDEN = 64
"""The size of what is read from the errors."""
_REACHES = (1, 1, 2, 4)
"""Each smooths what the one before it left, and so splits off a band."""
_STRIDE = 8
"""The U-Net halves the picture three times."""
_UNIT = 4.0
"""Values from 0 to 1 have a deviation of about one over this."""


class Network(Plugin):
    """Trained to restore the pixels of patches."""

    width: int = Field(default=32, ge=2, le=512)
    """Channels at half the resolution. A quarter has 1.5 times as many, and an eighth twice."""

    def corrector(self, channels: int, statistics: int) -> Corrector:
        return _Network(channels, statistics, self.width)


class _Block(nn.Module):
    """A residual block whose gains and thresholds follow the errors."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)
        self.schedule = nn.Linear(_HIDDEN, 2 * width)
        self.second.weight.data *= 0.3  # so that a new block is near the identity
        self.schedule.weight.data *= 0.1

    def forward(self, x: Tensor, read: Tensor) -> Tensor:
        gain, threshold = self.schedule(read)[..., None, None].chunk(2, 1)
        change: Tensor = self.second((self.first(x) + threshold).relu_() * (1 + gain))
        return x + change


class _Network(Corrector):
    def __init__(self, channels: int, statistics: int, width: int) -> None:
        super().__init__()
        fine, middle, coarse = width, 3 * width // 2, 2 * width
        self.read = nn.Sequential(
            nn.Linear(statistics, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.SiLU()
        )
        self.gains = nn.Linear(_HIDDEN, 1 + 2 * len(_REACHES))
        self.first = nn.Conv2d(2 * channels, fine, 4, 2, 1)
        self.blocks = nn.ModuleList(map(_Block, (fine, middle, coarse, middle)))
        self.down = nn.ModuleList([nn.Conv2d(fine, middle, 2, 2), nn.Conv2d(middle, coarse, 2, 2)])
        self.up = nn.ModuleList(
            [nn.ConvTranspose2d(coarse, middle, 2, 2), nn.ConvTranspose2d(middle, fine, 2, 2)]
        )
        self.merge = nn.Conv2d(fine, fine, 3, padding=1)
        self.last = nn.Conv2d(fine, 4 * channels, 3, padding=1)
        for weight in (*self.gains.parameters(), *self.last.parameters()):
            nn.init.zeros_(weight)  # so that an untrained network changes nothing

    def forward(self, pictures: Tensor, errors: Tensor) -> Tensor:
        with without_autocast(pictures.device):
            read = self.read(errors)
            outliers = pictures - median(pictures)
            filtered = _filtered(pictures, outliers, self.gains(read)[..., None, None])
        height, width = pictures.shape[2:]
        inputs = _UNIT * torch.cat([filtered - 0.5, outliers], 1)
        rows, columns = (_STRIDE * ((side + _STRIDE - 1) // _STRIDE) for side in (height, width))
        inputs = at_least(inputs, rows, columns)
        repairs = self._repairs(inputs.contiguous(memory_format=torch.channels_last), read)
        return filtered + repairs[..., :height, :width].to(pictures.dtype) / _UNIT

    def _repairs(self, inputs: Tensor, read: Tensor) -> Tensor:
        fine = self.blocks[0](self.first(inputs), read)
        middle = self.blocks[1](self.down[0](fine), read)
        coarse = self.blocks[2](self.down[1](middle), read)
        middle = self.blocks[3](middle + self.up[0](coarse), read)
        fine = fine + self.up[1](middle)
        return functional.pixel_shuffle(self.last(fine + self.merge(fine).relu_()), 2)


def _filtered(pictures: Tensor, outliers: Tensor, gains: Tensor) -> Tensor:
    """Move towards the median, and scale each band, in colour and in grey."""
    of_median, in_colour, in_grey = gains.split([1, len(_REACHES), len(_REACHES)], 1)
    result: Tensor = pictures - of_median * outliers
    rest = result
    grey = torch.zeros_like(pictures[:, :1])
    for index, reach in enumerate(_REACHES):
        padded = functional.pad(rest, [reach] * 4, mode="replicate")
        rows = padded[:, :, : -2 * reach] + padded[:, :, 2 * reach :]
        rows = rows.add(padded[:, :, reach:-reach], alpha=2)
        smooth = (rows[..., : -2 * reach] + rows[..., 2 * reach :]).add(
            rows[..., reach:-reach], alpha=2
        ) / 16
        band, rest = rest - smooth, smooth
        result = torch.addcmul(result, band, in_colour[:, index, None])
        grey = torch.addcmul(grey, band.mean(1, keepdim=True), in_grey[:, index, None])
    return result + grey
