"""Undoing blur, by Wiener's filter for the kernel that `blurs.py` estimates.

    X = (H* + R) Y / (|H|² + R),        R = λ N / (a S) + μ L

L is the Laplacian's response, and its term allows for a kernel that isn't quite right. The R above
the line keeps a frequency as it is where nothing can be won back, so a sharp picture is unchanged.
A blur brings in what lay outside the frame, so a margin around the picture is estimated with it.
"""

import torch
from torch import Tensor

from selfhealing.api.correction import Corrector
from selfhealing.api.options import Plugin
from selfhealing.plugins.feedback.corrections import spectra
from selfhealing.plugins.feedback.corrections.blurs import (
    REACH,
    BlurEstimator,
    natural_power,
    response,
)

_MARGIN = 32
"""Pixels between the picture's opposite edges, which the Fourier transform joins."""
_NOISE_WEIGHT = 5.0
"""λ."""
_MARGIN_STEPS, _SMOOTHNESS = (0.5, 0.1, 0.02), 0.004
"""μ in each step that estimates the margin, and in the filter itself."""
_COLOUR_SMOOTHNESS = 0.05
"""μ for the colour, which has less detail and gets no estimate of its margin."""


class Deconvolution(Plugin):
    """Estimates defocus, shake or softness of up to about 30 pixels across, and inverts it."""

    def corrector(self, channels: int, statistics: int) -> Corrector:
        return _Deconvolution()


class _Deconvolution(Corrector):
    def __init__(self) -> None:
        super().__init__()
        self.estimator = BlurEstimator()

    def forward(self, pictures: Tensor, errors: Tensor) -> Tensor:
        height, width = pictures.shape[2:]
        if min(height, width) + _MARGIN <= 2 * REACH:
            return pictures
        blur = self.estimator(pictures.mean(1))
        padded = _with_margin(pictures)
        grey = padded.mean(1)
        colour = padded - grey[:, None]
        kernel, laplacian = response(blur.kernel, grey), spectra.laplacian_response(grey)
        passed = spectra.power(kernel)
        noise = _NOISE_WEIGHT * blur.noise_ratio / natural_power(spectra.radial_frequency(grey))
        total = passed + noise

        inside = torch.nn.functional.pad(torch.ones_like(pictures[0, 0]), [0, _MARGIN] * 2) > 0
        for smoothness in _MARGIN_STEPS:
            explained = passed / (total + smoothness * laplacian)
            refitted = spectra.inverse(spectra.spectrum(grey) * explained[..., None], grey)
            grey = grey.where(inside, refitted)

        # Of the kernel and its mirror image, the right one leaves the fewest edges.
        even, odd = _filtered(grey, _gains(kernel, noise + _SMOOTHNESS * laplacian))
        variations = [_variation((even + sign * odd)[:, :height, :width]) for sign in (1, -1)]
        sign = torch.where(variations[0] <= variations[1], 1, -1).to(grey)[:, None, None]
        gains = _gains(kernel, noise + _COLOUR_SMOOTHNESS * laplacian)
        real, imaginary = gains[:, None, ..., 0], sign[:, None] * gains[:, None, ..., 1]
        coefficients = spectra.spectrum(colour)
        coefficients = coefficients * real[..., None] + _turned(coefficients) * imaginary[..., None]
        restored = (even + sign * odd)[:, None] + spectra.inverse(coefficients, grey)
        return restored[..., :height, :width]


def _with_margin(pictures: Tensor) -> Tensor:
    """Append a margin below and to the right, which fades from each edge to the opposite one."""
    ramp = (torch.arange(_MARGIN, device=pictures.device).to(pictures.dtype) + 1) / (_MARGIN + 1)
    for axis, weights in ((3, ramp), (2, ramp[:, None])):
        first, last = pictures.narrow(axis, 0, 1), pictures.narrow(axis, -1, 1)
        pictures = torch.cat([pictures, last + (first - last) * weights], axis)
    return pictures


def _gains(kernel: Tensor, damping: Tensor) -> Tensor:
    """Return the conjugate of the filter, for the response `kernel` and R."""
    total = spectra.power(kernel) + damping
    return torch.stack([(kernel[..., 0] + damping) / total, kernel[..., 1] / total], -1)


def _filtered(grey: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the conjugate of `gains`. Return what its real and its imaginary part contribute."""
    coefficients = spectra.spectrum(grey)
    even, odd = coefficients * gains[..., :1], _turned(coefficients) * gains[..., 1:]
    return spectra.inverse(even, grey), spectra.inverse(odd, grey)


def _turned(coefficients: Tensor) -> Tensor:
    """Multiply by −i."""
    return torch.stack([coefficients[..., 1], -coefficients[..., 0]], -1)


def _variation(grey: Tensor) -> Tensor:
    """Return each picture's total variation."""
    corner = grey[:, :-1, :-1]
    squares = (grey[:, 1:, :-1] - corner).square() + (grey[:, :-1, 1:] - corner).square()
    return squares.detach().sqrt().mean((1, 2))
