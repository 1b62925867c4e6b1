"""Removing stripes, waves and banding, which stand out as peaks in a picture's spectrum."""

from torch import Tensor
from torch.nn import functional

from selfhealing.api.correction import Corrector
from selfhealing.api.options import Plugin
from selfhealing.plugins.feedback.corrections import spectra
from selfhealing.plugins.feedback.corrections.measures import deviation, ramp

_CELL = 8
"""The background is the mean log power over squares of this many frequencies a side."""
_PEAK = 12.0
"""A frequency is damped from about this many times its background's power."""
_LOWEST_FREQUENCY = 0.03
"""Below this, a photograph's own spectrum is too steep to have a background."""
_SETS_IN = (0.12, 0.18)
"""The filter sets in between these deviations of the pattern, as shares of the picture's. A usual
photograph's own edges and borders make peaks of half that, and damping those misleads a model."""


class Notch(Plugin):
    """Damps each frequency whose power is far above that of its neighbours."""

    def corrector(self, channels: int, statistics: int) -> Corrector:
        return _Notch()


class _Notch(Corrector):
    def forward(self, pictures: Tensor, errors: Tensor) -> Tensor:
        coefficients = spectra.spectrum(pictures.contiguous())
        log_power = (spectra.power(coefficients).mean(1, keepdim=True) + 1e-6).log()
        cells = functional.avg_pool2d(log_power, _CELL, ceil_mode=True)
        background = functional.interpolate(cells, log_power.shape[2:], mode="bilinear")
        excess = (log_power - background).clamp(max=20).exp() / _PEAK
        excess = excess * (spectra.radial_frequency(pictures) > _LOWEST_FREQUENCY)
        damped = coefficients * (1 + excess.square()).rsqrt()[..., None]
        change = spectra.inverse(damped, pictures) - pictures
        share = deviation(change) / deviation(pictures - pictures.mean((2, 3), keepdim=True))
        return pictures + ramp(share, *_SETS_IN) * change
