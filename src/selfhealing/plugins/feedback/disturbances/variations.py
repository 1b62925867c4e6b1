"""Harmless variations of clean pictures, such as another camera or another resizing would bring.

All of one data set's pictures share the traces of how they were stored. Without these variations,
the dead band and the corrections would take any picture that lacks those traces for a damaged one.
"""

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing.plugins.feedback.disturbances.grids import chance, uniform

_SCALES = (0.5, 1.15)
_UNCHANGED = 0.25
"""This share of the pictures is left exactly as it is."""


def varied(x: Tensor) -> Tensor:
    """Resize, sharpen, and change the colours a little. The result is rounded to 8 bits."""
    pictures = torch.cat([_resized(picture) for picture in x.split(1)])
    smooth = functional.avg_pool2d(functional.pad(pictures, [1] * 4, mode="replicate"), 3, 1)
    pictures = pictures + (pictures - smooth) * uniform(x, -0.35, 0.7) * chance(x, 0.5)
    pictures = pictures.mean(1, keepdim=True).lerp(pictures, uniform(x, 0.8, 1.3))
    pictures = pictures.clamp(0, 1) ** uniform(x, -0.2, 0.2).exp()
    pictures = pictures + torch.randn_like(x) * uniform(x, -0.01, 0.008).clamp(min=0)
    return x.where(chance(x, _UNCHANGED), (255 * pictures).round() / 255)


def _resized(picture: Tensor) -> Tensor:
    """Scale a picture, and cut it or mirror it back to its size."""
    scale, (height, width) = float(torch.empty(()).uniform_(*_SCALES)), picture.shape[2:]
    size = max(1, round(scale * height)), max(1, round(scale * width))
    mode = "bicubic" if torch.rand(()) < 0.6 else "bilinear"
    picture = functional.interpolate(picture, size, mode=mode, antialias=bool(torch.rand(()) < 0.7))
    for axis in (2, 3):
        picture = torch.cat([picture, picture.flip(axis)], axis)
    return picture[..., :height, :width]
