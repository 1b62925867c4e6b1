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


def uniform(like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    """A number for each sample, which broadcasts over it."""
    return like.new_empty(len(like), *[1] * (like.ndim - 1)).uniform_(low, high)


def _axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def _length(x: Tensor) -> Tensor:
    return uniform(x, 0, log(max(1, min(*x.shape[2:], 8 * _SIDE) / _SIDE))).exp()


def _unit(x: Tensor) -> Tensor:
    return x / x.square().mean((1, *_axes(x)), keepdim=True).sqrt().clamp(min=1e-8)


def _filtered(x: Tensor, gain: Callable[[Tensor], Tensor]) -> Tensor:
    """`gain` maps each frequency's size, which in 4 samples of 10 is squeezed along a direction."""
    *leading, last = x.shape[2:]
    grids = [*map(torch.fft.fftfreq, leading), torch.fft.rfftfreq(last)]
    frequencies = torch.stack(torch.meshgrid(grids, indexing="ij")).to(x)
    direction = functional.normalize(torch.randn(len(x), len(grids)).to(x))
    along = torch.tensordot(direction, frequencies, 1)[:, None].square()
    across = (frequencies.square().sum(0) - along).clamp(min=0)
    size = (along + across * (uniform(x, -6, 0) * (uniform(x) < 0.4)).exp()).sqrt()
    spectrum = torch.fft.rfftn(x, dim=_axes(x)) * gain(size)
    return torch.as_tensor(torch.fft.irfftn(spectrum, x.shape[2:], _axes(x)))


def _field(x: Tensor, low: float, high: float, channels: int | None = None) -> Tensor:
    """Noise of unit power whose amplitude falls with the frequency's power `low` to `high`."""
    white = torch.randn(len(x), channels or x.shape[1], *x.shape[2:]).to(x)
    white = white if channels else white.lerp(white[:, :1], uniform(x, -0.7, 1.7).clamp(0, 1))
    return _unit(_filtered(white, lambda f: (f + 1 / max(x.shape[2:])) ** -uniform(x, low, high)))


def _convolved(x: Tensor, kernels: Tensor, reach: int) -> Tensor:
    """Each sample with its own kernels, of shape (samples, out, in, *size)."""
    convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[x.ndim - 3]
    padded = functional.pad(x, [reach] * (2 * len(_axes(x))), mode="replicate")
    found = convolve(padded.flatten(0, 1)[None], kernels.flatten(0, 1), groups=len(x))
    return found[0].unflatten(0, (len(x), -1))  # type: ignore[no-any-return]


def noise(x: Tensor, strength: Tensor) -> Tensor:
    """White or coloured, with light or heavy tails, and perhaps in proportion to the signal."""
    values = _field(x, -1, 1.2).where(uniform(x) > 0.4, torch.randn_like(x))
    values = _unit(values.sign() * values.abs() ** (1 + uniform(x, 0, 5) * (uniform(x) < 0.35)))
    level = 1 + (1.6 * x - 1) * uniform(x) * (uniform(x) < 0.4)
    return x + 0.7 * x.std() * strength * level * values


def lowpass(x: Tensor, strength: Tensor) -> Tensor:
    """Loss of detail, in every direction or in one."""
    padded = functional.pad(x, [4] * (2 * len(_axes(x))), mode="replicate")
    cut, order = 8 * strength * _length(x), uniform(x, 2, 6)
    found = _filtered(padded, lambda f: 1 / (1 + (f * cut) ** order))
    return functional.pad(found, [-4] * (2 * len(_axes(x))))


def kernel(x: Tensor, strength: Tensor) -> Tensor:
    """A random filter of width 5, which smears, doubles or sharpens."""
    shape = [5] * len(_axes(x))
    places = torch.meshgrid([torch.arange(-2.0, 3)] * len(shape), indexing="ij")
    logits = torch.randn(len(x), 1, *shape).to(x) * uniform(x, 0, 3)
    logits = logits - torch.stack(places).square().sum(0).to(x) * uniform(x)
    weights = logits.flatten(1).softmax(1).view_as(logits)
    ripple = torch.randn_like(weights) * 0.15 * uniform(x) * (uniform(x) < 0.3)
    weights = weights + ripple - ripple.mean(_axes(x), keepdim=True)
    own = weights.repeat_interleave(x.shape[1], 0)[:, None]
    found = _convolved(x.flatten(0, 1)[:, None], own, 2).view_as(x)
    return x.lerp(found, (1.5 * strength).clamp(max=1))


def tone(x: Tensor, strength: Tensor) -> Tensor:
    """A smooth curve on the values, and changes of saturation, contrast and level."""
    mean = x.mean(_axes(x), keepdim=True)
    alike = uniform(x, 0, 2).clamp(max=1)
    bends = [torch.randn_like(mean).lerp(torch.randn_like(alike), alike) / k for k in (1, 2, 3)]
    curve = sum(each * torch.sin(pi * k * x) for k, each in enumerate(bends, 1))
    x = x + 0.2 * strength * uniform(x) * curve
    x = x.mean(1, keepdim=True).lerp(x, (strength * uniform(x, -1.2, 1.2)).exp())
    level = strength * uniform(x) * (uniform(x, -0.3, 0.3) + 0.05 * torch.randn_like(mean))
    return mean.lerp(x, (strength * uniform(x, -2.4, 0.6)).exp()) + level


def overlay(x: Tensor, strength: Tensor) -> Tensor:
    """A veil in front: smooth, patchy or in specks."""
    cover = torch.sigmoid(_field(x, 0, 2.5, 1) * uniform(x, 0, 5) - uniform(x, -1, 4))
    veil = uniform(x, 0, 1.1) + 0.3 * uniform(x) * _field(x, 0.3, 2.5)
    return x.lerp(veil, (1.2 * strength * cover).clamp(max=1))


def warp(x: Tensor, strength: Tensor) -> Tensor:
    """Positions move along each axis in turn, by a field from smooth to rough."""
    length, whole = 1.1 * strength * _length(x), uniform(x) < 0.5
    for axis, field in zip(_axes(x), _field(x, -0.3, 2.5, x.ndim - 2).split(1, 1), strict=True):
        last = x.shape[axis] - 1
        places = torch.arange(last + 1).to(x).view(-1, *[1] * (x.ndim - 1 - axis)) + length * field
        places = places.round().where(whole, places).clamp(0, last).expand_as(x)
        below, above = (x.gather(axis, each.long()) for each in (places.floor(), places.ceil()))
        x = below.lerp(above, places.frac())
    return x


def network(x: Tensor, strength: Tensor) -> Tensor:
    """What a small convolutional network with random weights makes of the sample."""
    shape, channels = [3] * len(_axes(x)), x.shape[1]
    first = torch.randn(len(x), 6, channels, *shape).to(x) * 3 / (channels * 3 ** len(shape)) ** 0.5
    hidden = _convolved(x - 0.5, first, 1) + 0.3 * torch.randn(len(x), 6, *[1] * len(shape)).to(x)
    hidden = torch.sin(hidden * uniform(x, 0, 2.5).exp())
    change = _convolved(hidden, torch.randn(len(x), channels, 6, *shape).to(x), 1)
    change = change - change.mean(_axes(x), keepdim=True)
    return x + 0.8 * x.std() * strength * _unit(
        change.lerp(change.mean(1, keepdim=True), uniform(x))
    )


def sparsify(x: Tensor, strength: Tensor) -> Tensor:
    """The weakest Fourier coefficients are lost, as in lossy coding."""
    spectrum = torch.fft.rfftn(x, dim=_axes(x), norm="ortho")
    kept = spectrum.abs() > 0.8 * x.std() * strength * uniform(x, 0.3, 1) * _length(x)
    return torch.as_tensor(torch.fft.irfftn(spectrum * kept, x.shape[2:], _axes(x), norm="ortho"))


FAMILIES = {
    each.__name__: each for each in (noise, lowpass, kernel, tone, overlay, warp, network, sparsify)
}
