"""Statistics of a long signal's spectrogram, which show hiss, hum and a narrow band."""

from math import pi

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing.api.control import Site

_WINDOW, _BANDS = 64, 16
"""Frames of this many samples overlap by half, and their bins are pooled to this many bands."""
_FEWEST_POSITIONS, _MOST_CHANNELS = 512, 4
"""Shorter signals have too few frames, and one of more channels is often a spectrogram already."""
_FLOOR = 1e-7
"""Added to each power, as a share of the signal's mean power."""


def filters_for(site: Site) -> Tensor | None:
    """Return the kernels of a short Fourier transform, if the site is a long signal."""
    is_long = len(site.grid) == 1 and site.positions >= _FEWEST_POSITIONS
    if not (site.is_input and is_long and site.features <= _MOST_CHANNELS):
        return None
    phases = torch.outer(torch.arange(_WINDOW // 2) + 0.5, torch.arange(_WINDOW)) * 2 * pi / _WINDOW
    return (torch.cat([phases.cos(), phases.sin()]) * torch.hann_window(_WINDOW))[:, None]


def spectrogram_statistics(signals: Tensor, filters: Tensor) -> Tensor:
    """Map (batch, time, channels) to each band's log mean, mean log and least log power.

    The least is the noise floor. All are relative to the signal's own power.
    """
    centred = (signals - signals.mean(1, keepdim=True)).mT.flatten(0, 1)[:, None]
    frames = functional.conv1d(centred, filters, stride=_WINDOW // 2, padding=_WINDOW // 2)
    powers = frames.square().unflatten(1, (2, _BANDS, -1)).sum((1, 3))
    powers = powers.unflatten(0, (-1, signals.shape[2])).mean(1)
    powers = powers / (powers.mean((1, 2), keepdim=True) + 1e-20) + _FLOOR
    # A mean over a few frames, since the least of single ones would be mostly chance.
    smoothed = functional.avg_pool1d(powers, 5, 1, 2, count_include_pad=False).log()
    return torch.cat([powers.mean(2).log(), smoothed.mean(2), smoothed.amin(2)], 1)
