"""Estimating a picture's blur from its spectrum.

A sharp photograph's power falls as a power law S(f) of the frequency. Under a blur with the
response H and noise of power N, it is a S(f) |H(f)|² + N. Of several hundred blurs, the estimate is
the one that comes nearest to the picture's own log power. The zeros of H decide between most.
"""

from functools import cache
from math import pi
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing.plugins.feedback.corrections import spectra

REACH = 24
"""A kernel reaches this many pixels from its middle."""
_TILE = 128
"""The power is averaged over up to nine tiles of this side, which resolves the zeros of H."""
_SLOPE = 2.4
"""The exponent of S."""
_BAND, _UNBLURRED, _ONLY_NOISE = (0.02, 0.25), 0.05, 0.35
"""The fit uses this band. Below the second frequency it finds a, and above the third N."""
_OFF_AXIS = 0.01
"""Horizons and walls put much power on the axes, so frequencies this near them are left out."""
_SUBPIXELS = 3
"""Kernels are drawn at this many times the resolution, so that their edges are smooth."""


class Blur(NamedTuple):
    kernel: Tensor
    """(batch, side, side). Its spectrum doesn't tell it from its mirror image."""
    noise_ratio: Tensor
    """(batch, 1, 1): N / a."""


def natural_power(frequency: Tensor) -> Tensor:
    """Return S, which levels off at the frequency of a whole picture."""
    return (frequency + 0.004) ** -_SLOPE


class BlurEstimator(nn.Module):
    """Its tables are constants, and so aren't saved."""

    kernels: Tensor
    expected: Tensor
    window: Tensor
    bins: Tensor
    weights: Tensor
    low_weights: Tensor
    noise_weights: Tensor
    unwhitening: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, table in _tables().items():
            self.register_buffer(name, table.clone(), persistent=False)

    def forward(self, grey: Tensor) -> Blur:
        log_power = self._log_power(grey.detach())
        noise = 1.2 * (log_power @ self.noise_weights).exp()[:, None]
        observed = log_power.index_select(1, self.bins)
        # The amplitude that fits the lowest frequencies, then one Gauss-Newton step from there.
        log_amplitude = (observed @ self.low_weights)[
            :, None
        ] - self.expected.log() @ self.low_weights
        signal = (log_amplitude.exp() / noise)[..., None] * self.expected
        residual = (observed - noise.log())[:, None] - (1 + signal).log()
        slope = signal / (1 + signal)
        along = (residual * slope) @ self.weights
        step = along / (slope.square() @ self.weights + 1e-6)
        best = (
            (residual.square() @ self.weights - step * along).nan_to_num().argmin(1, keepdim=True)
        )
        amplitude = (log_amplitude + step.clamp(-3, 3)).gather(1, best).exp()
        return Blur(self.kernels[best[:, 0]], (noise / amplitude)[..., None])

    def _log_power(self, grey: Tensor) -> Tensor:
        """Return Welch's estimate, flat. A Laplacian keeps low frequencies from leaking upwards."""
        edges = 4 * grey[:, 1:-1, 1:-1] - grey[:, 2:, 1:-1] - grey[:, :-2, 1:-1]
        edges = edges - grey[:, 1:-1, 2:] - grey[:, 1:-1, :-2]
        rows, columns = (max(0, _TILE - side) for side in edges.shape[1:])
        edges = functional.pad(edges, [columns // 2, -(-columns // 2), rows // 2, -(-rows // 2)])
        tops, lefts = (
            [(side - _TILE) * half // 2 for half in range(3)] for side in edges.shape[1:]
        )
        tiles = [edges[:, top : top + _TILE, left : left + _TILE] for top in tops for left in lefts]
        power = spectra.power(spectra.spectrum(torch.stack(tiles, 1) * self.window)).mean(1)
        return (power.flatten(1) * self.unwhitening + 1e-9).log()


def response(kernels: Tensor, like: Tensor) -> Tensor:
    """Return the spectrum of centred `kernels`, at the height and width of `like`."""
    side = kernels.shape[-1]
    padded = functional.pad(kernels, [0, like.shape[-1] - side, 0, like.shape[-2] - side])
    return spectra.spectrum(padded.roll((-REACH, -REACH), (-2, -1)))


@cache
@torch.inference_mode(False)
def _tables() -> dict[str, Tensor]:
    hann = torch.hann_window(_TILE, dtype=torch.float32, device="cpu")
    window, kernels = hann.outer(hann), _kernels()
    radius, (rows, columns) = spectra.radial_frequency(window), spectra.frequencies(window)
    # The window makes neighbouring frequencies nearly alike, so every other one is enough.
    alternate = (torch.arange(_TILE)[:, None] + torch.arange(len(columns))) % 2 == 0
    used = (radius > _BAND[0]) & (radius < _BAND[1]) & (rows.minimum(columns) > _OFF_AXIS)
    used &= alternate
    whitening = spectra.laplacian_response(window).square().clamp(min=1e-9)

    # The window smears the spectrum, which is a product of autocorrelations.
    taper = torch.fft.irfft2(spectra.power(spectra.spectrum(window)))
    ideal = spectra.power(response(kernels, window)) * natural_power(radius) * whitening
    smeared = torch.fft.rfft2(torch.fft.irfft2(ideal) * taper / taper[0, 0]).real / whitening

    def summing_to_one(weights: Tensor) -> Tensor:
        return weights / weights.sum()

    return {
        "kernels": kernels,
        "expected": smeared[:, used].clamp(min=1e-6),
        "window": window,
        "bins": used.flatten().nonzero()[:, 0],
        "weights": summing_to_one(1 / radius[used]),
        "low_weights": summing_to_one((radius[used] < _UNBLURRED).float()),
        "noise_weights": summing_to_one((radius > _ONLY_NOISE).flatten().float()),
        "unwhitening": 1 / (whitening.flatten() * window.square().sum()),
    }


def _kernels() -> Tensor:
    """Draw no blur, discs, squares, bells, and even and fading streaks, in many sizes."""
    steps = torch.arange(_SUBPIXELS * (2 * REACH + 1), dtype=torch.float32, device="cpu")
    columns = (steps - steps.mean()) / _SUBPIXELS
    rows = columns[:, None]
    radius, half_side = rows.hypot(columns), rows.abs().maximum(columns.abs())

    def bell(distance: Tensor) -> Tensor:
        return (-distance.square() / 2).clamp(min=-30).exp()

    shapes = [half_side < 0.5]
    shapes += [radius < 1.5 * 1.06**step for step in range(37)]
    shapes += [half_side < 1.5 * 1.08**step for step in range(22)]
    shapes += [bell(radius / (0.6 * 1.17**step)) for step in range(16)]
    streaks = [(2 * 1.12**step, False) for step in range(19)]
    streaks += [(2 * 1.35**step, True) for step in range(8)]
    for length, fades in streaks:
        count = min(48, max(8, round((4 if fades else 3.2) * length)))
        for angle in torch.arange(count, device="cpu") * pi / count:
            along = (rows * angle.cos() + columns * angle.sin()) / length
            line = (columns * angle.cos() - rows * angle.sin()).abs() < 0.4
            # A fading streak starts where it puts its centre of mass in the middle.
            shapes.append(line * (bell(along + 0.8) * (along > -0.8) if fades else along.abs() < 1))
    kernels = torch.cat(
        [functional.avg_pool2d(shape[None].float(), _SUBPIXELS) for shape in shapes]
    )
    return kernels / kernels.sum((1, 2), keepdim=True)
