"""Further families of damage to signals, such as sound or a sensor's readings over time.

They have the form of those in `grids.py`, with time as the one axis. Power in a signal spans many
orders of magnitude, so their strengths are drawn in decibels.
"""

from math import pi

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing.plugins.feedback.disturbances.grids import uniform

_KNOTS = 7
"""A random frequency response is drawn at this many frequencies, and is straight between them."""


def _amplitude(decibels: Tensor) -> Tensor:
    return torch.pow(10, decibels / 20)


def _centred(x: Tensor) -> tuple[Tensor, Tensor]:
    mean = x.mean(2, keepdim=True)
    return x - mean, mean


def _at_power_of(values: Tensor, like: Tensor) -> Tensor:
    power, wanted = (part.square().mean(2, keepdim=True) for part in (values, like))
    return values * (wanted / power.clamp(min=1e-20)).sqrt()


def _equalised(x: Tensor, depth: Tensor) -> Tensor:
    """Apply a random response that falls by up to `depth` decibels from its peak."""
    spectrum = torch.fft.rfft(x)
    walk = torch.randn(len(x), 1, _KNOTS).to(x).cumsum(2)
    walk = (walk - walk.amax(2, keepdim=True)) / (walk.amax(2) - walk.amin(2))[..., None]
    # The knots lie closer together at low frequencies, where most signals have their detail.
    places = torch.linspace(0, 1, spectrum.shape[2]).to(x) ** uniform(x, 0.3, 1) * (_KNOTS - 1)
    below = places.floor().clamp(max=_KNOTS - 2)
    response = walk.gather(2, below.long()).lerp(walk.gather(2, below.long() + 1), places - below)
    return torch.as_tensor(torch.fft.irfft(spectrum * _amplitude(depth * response), x.shape[2]))


def equaliser(x: Tensor, strength: Tensor) -> Tensor:
    """Damp some frequencies and change the gain, as another microphone or line does."""
    centred, mean = _centred(x)
    gain = _amplitude(strength * uniform(x, -10, 6))
    return mean + gain * _equalised(centred, strength * uniform(x, 20, 70))


def background(x: Tensor, strength: Tensor) -> Tensor:
    """Add noise of a random colour, or a periodic wave with overtones."""
    time = torch.arange(x.shape[2]).to(x)
    phase = time * pi * uniform(x, -5, -1).exp() + uniform(x, 0, 2 * pi)
    wave = torch.tanh(uniform(x, 0, 4).exp() * (phase.sin() + uniform(x, -0.8, 0.8)))
    source = wave.expand_as(x).where(uniform(x) < 0.3, torch.randn_like(x))
    added = _equalised(_centred(source)[0], uniform(x, -10, 40).clamp(min=0))
    return x + _amplitude(30 * strength - 28) * _at_power_of(added, _centred(x)[0])


def distortion(x: Tensor, strength: Tensor) -> Tensor:
    """Flatten the peaks, as an overdriven amplifier does."""
    centred, mean = _centred(x)
    peak = centred.abs().amax(2, keepdim=True).clamp(min=1e-12)
    limit, hardness = peak * _amplitude(-32 * strength), uniform(x, 1, 6)
    flattened = centred / (1 + (centred / limit).abs() ** hardness) ** (1 / hardness)
    return mean + flattened.lerp(_at_power_of(flattened, centred), uniform(x, -1, 1).clamp(min=0))


def echo(x: Tensor, strength: Tensor) -> Tensor:
    """Add delayed copies that die away."""
    (centred, mean), length = _centred(x), x.shape[2]
    decay = torch.arange(length).to(x) / (length * strength * uniform(x, 0.02, 0.25))
    response = functional.normalize(torch.randn_like(x[:, :1]) * (-decay).exp(), dim=2)
    spectra = (torch.fft.rfft(part, 2 * length) for part in (centred, response))
    echoes = torch.fft.irfft(torch.mul(*spectra))[..., :length]
    return mean + centred.lerp(echoes, strength.clamp(max=1))


FAMILIES = {family.__name__: family for family in (equaliser, background, distortion, echo)}
