"""Families of damage to pictures and signals, after PRIME and DeepAugment.

See Modas et al. (2022) and Hendrycks et al. (2021). Each family maps a batch, as (samples,
channels, *grid) from 0 to 1, and each sample's strength from 0 to 1, to the damaged batch. Every
sample draws its own member of the family. Lengths suit a side of 32, and may grow with the side.
"""

from collections.abc import Callable
from math import log, pi

import torch
from torch import Tensor
from torch.nn import functional

_SIDE = 32
"""The side, in positions, that the families' lengths suit."""


def uniform(like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    """Draw one number for each sample, in a shape that broadcasts over the sample."""
    return like.new_empty(len(like), *[1] * (like.ndim - 1)).uniform_(low, high)


def chance(like: Tensor, probability: float) -> Tensor:
    """Draw a mask that holds each sample with `probability`. As a factor, it zeroes the others."""
    return uniform(like) < probability


def _grid_axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def relative_side(x: Tensor) -> float:
    """Return the shortest side over `_SIDE`, from 1 to 8."""
    return max(1, min(*x.shape[2:], 8 * _SIDE) / _SIDE)


def _length_scale(x: Tensor) -> Tensor:
    """Draw a log-uniform factor on lengths, from 1 to the relative side."""
    return uniform(x, 0, log(relative_side(x))).exp()


def _amplitude_scale(x: Tensor) -> Tensor | float:
    """Draw a factor on what is added to a picture. A large one has the pixels to outvote more."""
    if x.ndim < 4 or relative_side(x) == 1:
        return 1.0
    return relative_side(x) ** (0.65 * uniform(x).sqrt())


def unit_power(x: Tensor) -> Tensor:
    """Scale each sample to a mean square of 1."""
    return x / x.square().mean((1, *_grid_axes(x)), keepdim=True).sqrt().clamp(min=1e-8)


def filtered(x: Tensor, gain: Callable[[Tensor], Tensor]) -> Tensor:
    """Multiply each sample's spectrum by `gain` of the frequency's magnitude.

    In 4 samples of 10 the filter is directional: frequencies across a random direction count less.
    """
    *leading, last = x.shape[2:]
    grids = [*map(torch.fft.fftfreq, leading), torch.fft.rfftfreq(last)]
    frequencies = torch.stack(torch.meshgrid(grids, indexing="ij")).to(x)
    direction = functional.normalize(torch.randn(len(x), len(grids)).to(x))
    along = torch.tensordot(direction, frequencies, 1)[:, None].square()
    across = (frequencies.square().sum(0) - along).clamp(min=0)
    log_squeeze = uniform(x, -6, 0) * chance(x, 0.4)
    magnitude = (along + across * log_squeeze.exp()).sqrt()
    spectrum = torch.fft.rfftn(x, dim=_grid_axes(x)) * gain(magnitude)
    return torch.as_tensor(torch.fft.irfftn(spectrum, x.shape[2:], _grid_axes(x)))


def random_field(x: Tensor, low: float, high: float, channels: int | None = None) -> Tensor:
    """Draw noise of unit power, whose amplitude falls as 1/fᵃ, with a from `low` to `high`.

    It has `channels` independent channels or, by default, those of `x` with a random correlation.
    """
    white = torch.randn(len(x), channels or x.shape[1], *x.shape[2:]).to(x)
    if not channels:
        shared = uniform(x, -0.7, 1.7).clamp(0, 1)
        white = white.lerp(white[:, :1], shared)
    lowest_frequency = 1 / max(x.shape[2:])
    coloured = filtered(white, lambda f: (f + lowest_frequency) ** -uniform(x, low, high))
    return unit_power(coloured)


def _convolved(x: Tensor, kernels: Tensor, padding: int) -> Tensor:
    """Convolve each sample with its own kernels, of shape (samples, out, in, *size)."""
    convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[x.ndim - 3]
    padded = functional.pad(x, [padding] * (2 * len(_grid_axes(x))), mode="replicate")
    convolved = convolve(padded.flatten(0, 1)[None], kernels.flatten(0, 1), groups=len(x))
    return convolved[0].unflatten(0, (len(x), -1))  # type: ignore[no-any-return]


def noise(x: Tensor, strength: Tensor) -> Tensor:
    """Add white or coloured noise, with light or heavy tails, perhaps in proportion to `x`."""
    coloured = random_field(x, -1, 1.2)
    values = coloured.where(uniform(x) > 0.4, torch.randn_like(x))
    tail_power = 1 + uniform(x, 0, 5) * chance(x, 0.35)
    values = unit_power(values.sign() * values.abs() ** tail_power)
    level = 1 + (1.6 * x - 1) * uniform(x) * chance(x, 0.4)
    return x + 0.7 * x.std() * strength * _amplitude_scale(x) * level * values


def lowpass(x: Tensor, strength: Tensor) -> Tensor:
    """Remove detail, in every direction or in one."""
    padded = functional.pad(x, [4] * (2 * len(_grid_axes(x))), mode="replicate")
    cutoff_period, order = 8 * strength * _length_scale(x), uniform(x, 2, 6)
    blurred = filtered(padded, lambda f: 1 / (1 + (f * cutoff_period) ** order))
    return functional.pad(blurred, [-4] * (2 * len(_grid_axes(x))))


def kernel(x: Tensor, strength: Tensor) -> Tensor:
    """Apply a random filter of width 5, which smears, doubles or sharpens."""
    shape = [5] * len(_grid_axes(x))
    offsets = torch.meshgrid([torch.arange(-2.0, 3)] * len(shape), indexing="ij")
    logits = torch.randn(len(x), 1, *shape).to(x) * uniform(x, 0, 3)
    logits = logits - torch.stack(offsets).square().sum(0).to(x) * uniform(x)
    weights = logits.flatten(1).softmax(1).view_as(logits)
    ripple = torch.randn_like(weights) * 0.15 * uniform(x) * chance(x, 0.3)
    weights = weights + ripple - ripple.mean(_grid_axes(x), keepdim=True)
    per_channel = weights.repeat_interleave(x.shape[1], 0)[:, None]
    convolved = _convolved(x.flatten(0, 1)[:, None], per_channel, 2).view_as(x)
    return x.lerp(convolved, (1.5 * strength).clamp(max=1))


def tone(x: Tensor, strength: Tensor) -> Tensor:
    """Apply a smooth curve to the values, and change the saturation, the contrast and the level."""
    mean = x.mean(_grid_axes(x), keepdim=True)
    shared = uniform(x, 0, 2).clamp(max=1)
    bends = [torch.randn_like(mean).lerp(torch.randn_like(shared), shared) / k for k in (1, 2, 3)]
    curve = sum(bend * torch.sin(pi * k * x) for k, bend in enumerate(bends, 1))
    x = x + 0.2 * strength * uniform(x) * curve
    saturation = (strength * uniform(x, -1.2, 1.2)).exp()
    x = x.mean(1, keepdim=True).lerp(x, saturation)
    level = strength * uniform(x) * (uniform(x, -0.3, 0.3) + 0.05 * torch.randn_like(mean))
    contrast = (strength * uniform(x, -2.4, 0.6)).exp()
    return mean.lerp(x, contrast) + level


def overlay(x: Tensor, strength: Tensor) -> Tensor:
    """Put a veil in front of the sample: smooth, patchy or in specks."""
    cover = torch.sigmoid(random_field(x, 0, 2.5, 1) * uniform(x, 0, 5) - uniform(x, -1, 4))
    veil = uniform(x, 0, 1.1) + 0.3 * uniform(x) * random_field(x, 0.3, 2.5)
    return x.lerp(veil, (1.2 * strength * cover).clamp(max=1))


def warp(x: Tensor, strength: Tensor) -> Tensor:
    """Move positions along each axis in turn, by a random field that is smooth or rough."""
    distance = 1.1 * strength * _length_scale(x)
    whole_steps = chance(x, 0.5)
    fields = random_field(x, -0.3, 2.5, x.ndim - 2).split(1, 1)
    for axis, field in zip(_grid_axes(x), fields, strict=True):
        last = x.shape[axis] - 1
        positions = torch.arange(last + 1).to(x).view(-1, *[1] * (x.ndim - 1 - axis))
        sources = positions + distance * field
        sources = sources.round().where(whole_steps, sources).clamp(0, last).expand_as(x)
        below = x.gather(axis, sources.floor().long())
        above = x.gather(axis, sources.ceil().long())
        x = below.lerp(above, sources.frac())
    return x


def network(x: Tensor, strength: Tensor) -> Tensor:
    """Add what a small convolutional network with random weights makes of the sample."""
    shape, channels, width = [3] * len(_grid_axes(x)), x.shape[1], 6
    fan_in = channels * 3 ** len(shape)
    first_kernels = torch.randn(len(x), width, channels, *shape).to(x) * 3 / fan_in**0.5
    bias = 0.3 * torch.randn(len(x), width, *[1] * len(shape)).to(x)
    hidden = _convolved(x - 0.5, first_kernels, 1) + bias
    hidden = torch.sin(hidden * uniform(x, 0, 2.5).exp())
    second_kernels = torch.randn(len(x), channels, width, *shape).to(x)
    change = _convolved(hidden, second_kernels, 1)
    change = change - change.mean(_grid_axes(x), keepdim=True)
    change = change.lerp(change.mean(1, keepdim=True), uniform(x))
    return x + 0.8 * x.std() * strength * unit_power(change)


def sparsify(x: Tensor, strength: Tensor) -> Tensor:
    """Drop the weakest Fourier coefficients, as lossy coding does."""
    spectrum = torch.fft.rfftn(x, dim=_grid_axes(x), norm="ortho")
    kept = spectrum.abs() > 0.8 * x.std() * strength * uniform(x, 0.3, 1) * _length_scale(x)
    return torch.as_tensor(
        torch.fft.irfftn(spectrum * kept, x.shape[2:], _grid_axes(x), norm="ortho")
    )


FAMILIES = {
    family.__name__: family
    for family in (noise, lowpass, kernel, tone, overlay, warp, network, sparsify)
}
