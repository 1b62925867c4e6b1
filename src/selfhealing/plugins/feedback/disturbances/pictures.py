"""Further families of damage to pictures, which a large picture has the detail to survive.

Each has the form of a family in `grids.py`, and takes (samples, channels, height, width).
"""

from math import pi

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing.plugins.feedback.disturbances.grids import (
    chance,
    filtered,
    random_field,
    relative_side,
    uniform,
    unit_power,
)


def _scale(x: Tensor) -> float:
    """Return the factor on lengths. A model bears damage about this much coarser than at 32."""
    return float(relative_side(x) ** 0.7)


def outliers(x: Tensor, strength: Tensor) -> Tensor:
    """Replace scattered pixels, or single channels of them, by values that lean to the extremes."""
    draws = torch.rand_like(x)
    is_hit = draws.where(chance(x, 0.5), draws[:, :1]) < 0.12 * _scale(x) * strength * uniform(x)
    values = torch.rand_like(x) - uniform(x, 0.2, 0.8)
    values = 0.5 + values.where(chance(x, 0.6), values[:, :1]) * uniform(x, 0, 4).exp()
    return values.where(is_hit, x)


def interference(x: Tensor, strength: Tensor) -> Tensor:
    """Add a pattern with a narrow spectrum: waves, or lines along an axis."""
    frequency, angle = uniform(x, 0.04, 0.5), uniform(x, 0, pi)
    angle = angle.where(chance(x, 0.5), (angle / (pi / 2)).round() * pi / 2)
    rows = torch.fft.fftfreq(x.shape[2]).to(x)[:, None]
    columns = torch.fft.rfftfreq(x.shape[3]).to(x)
    along = (rows * angle.cos() + columns * angle.sin()).abs()
    across = columns * angle.cos() - rows * angle.sin()
    gain = 1 / (
        1
        + ((along - frequency) / uniform(x, -6, 0).exp()) ** 4
        + (across / uniform(x, -6, -3).exp()) ** 4
    )
    white = torch.randn_like(x)
    white = white.where(chance(x, 0.4), white[:, :1])
    pattern = torch.fft.irfft2(torch.fft.rfft2(white) * gain, x.shape[2:])
    return x + 0.08 * _scale(x) * strength * unit_power(pattern)


def smear(x: Tensor, strength: Tensor) -> Tensor:
    """Average over a random shape with a hard edge, from round to nearly a line."""
    reach = round(4 * _scale(x))
    offsets = torch.arange(-reach, reach + 1).to(x)
    angle, length = uniform(x, 0, pi), 0.5 + 3 * _scale(x) * strength * uniform(x, 0.3, 1)
    along = offsets[:, None] * angle.cos() + offsets * angle.sin()
    across = offsets * angle.cos() - offsets[:, None] * angle.sin()
    is_narrow = chance(x, 0.5)
    across = across + is_narrow * uniform(x, -0.3, 0.3) * along.square() / length
    width = (length * uniform(x, 0.8, 1)).where(~is_narrow, uniform(x, 0.5, 1))
    corners = uniform(x, 1.5, 3)
    radius = ((along / length).abs() ** corners + (across / width).abs() ** corners) ** (
        1 / corners
    )
    weights = torch.sigmoid(4 * (1 - radius) * width)
    weights = weights * (is_narrow * uniform(x, -1, 1) * along / length).clamp(max=2).exp()
    weights = _centred(weights / weights.sum((2, 3), keepdim=True), offsets)
    padded = functional.pad(x, [reach] * 4, mode="replicate")
    response = torch.fft.rfft2(weights, padded.shape[2:])
    smeared: Tensor = torch.fft.irfft2(torch.fft.rfft2(padded) * response, padded.shape[2:])
    return smeared[..., 2 * reach :, 2 * reach :]


def _centred(kernels: Tensor, offsets: Tensor) -> Tensor:
    """Move each kernel's centre of mass to the nearest pixel to its middle."""
    centres = torch.stack([kernels.sum(axis)[:, 0] @ offsets for axis in (3, 2)], 1)
    shifts = (-centres).round().long().tolist()
    return torch.stack([k.roll(shift, (1, 2)) for k, shift in zip(kernels, shifts, strict=True)])


def cells(x: Tensor, strength: Tensor) -> Tensor:
    """Hold each value over a cell of a grid, whose lines may be uneven and bent."""
    size = 1 + 1.4 * _scale(x) * strength * uniform(x, 0.4, 1)
    smoothness = size * uniform(x, 0, 2.5)
    x = filtered(x, lambda f: 1 / (1 + (f * smoothness) ** 4))
    bends = random_field(x, 0.5, 2, 2) * size * uniform(x, -1, 0.6).clamp(min=0)
    for axis, bend in zip((2, 3), bends.split(1, 1), strict=True):
        positions = torch.arange(x.shape[axis]).to(x).view(-1, *[1] * (3 - axis))
        step, start = size * uniform(x, 0.85, 1.15), uniform(x)
        sources = (((positions + bend) / step + start).round() - start) * step
        x = x.gather(axis, sources.round().clamp(0, x.shape[axis] - 1).long().expand_as(x))
    return x


def rounding(x: Tensor, strength: Tensor) -> Tensor:
    """Round the values, or their cosine coefficients in blocks of a random size."""
    pictures = []
    for picture, level in zip(x, strength, strict=True):
        size = max(1, int(torch.randint(-2, 13, ())))
        index = torch.arange(size).to(x)
        basis = functional.normalize(torch.cos(pi * index[:, None] * (index + 0.5) / size))
        height, width = picture.shape[1:]
        padded = functional.pad(picture, [0, -width % size, 0, -height % size], mode="replicate")
        blocks = padded.unfold(1, size, size).unfold(2, size, size)
        coefficients = basis @ blocks @ basis.T
        coarseness = 1 + torch.rand(()) * 8 * (index[:, None] + index) / size
        step = 0.1 * _scale(x) * level * (0.3 + 0.7 * torch.rand(())) * coarseness
        grey = coefficients.mean(0)
        colour_step = step * (0.5 + torch.rand(()))
        coefficients = (grey / step).round() * step + (
            (coefficients - grey) / colour_step
        ).round() * colour_step
        blocks = basis.T @ coefficients @ basis
        pictures.append(blocks.transpose(2, 3).reshape(padded.shape)[:, :height, :width])
    return torch.stack(pictures)


def marks(x: Tensor, strength: Tensor) -> Tensor:
    """Draw light or dark marks over the picture: dots, strokes or blots."""
    size, angle = _scale(x) * uniform(x, -1, 0.8).exp(), uniform(x, 0, pi)
    length = size * uniform(x, -0.5, 2.3).clamp(min=0).exp()
    rows = torch.fft.fftfreq(x.shape[2]).to(x)[:, None]
    columns = torch.fft.rfftfreq(x.shape[3]).to(x)
    along = (rows * angle.cos() + columns * angle.sin()) * length
    across = (columns * angle.cos() - rows * angle.sin()) * size
    gain = (-2 * (along.square() + across.square())).clamp(min=-30).exp()
    field = torch.fft.irfft2(torch.fft.rfft2(torch.randn_like(x[:, :1])) * gain, x.shape[2:])
    threshold = 2.3 - 1.8 * strength * uniform(x, 0.4, 1)
    cover = ((unit_power(field) - threshold) * uniform(x, -0.7, 1.5).exp()).clamp(0, 1)
    colour = uniform(x, -0.3, 2).clamp(0, 1) + 0.08 * torch.randn_like(x[..., :1, :1])
    return x.lerp(colour, cover * uniform(x, 0.6, 1))


FAMILIES = {
    family.__name__: family for family in (outliers, interference, smear, cells, rounding, marks)
}
