"""Clean samples, given the mean and the power spectrum of a shifted set."""

from dataclasses import dataclass

import torch
from torch import Tensor

from selfhealing.plugins.feedback.disturbances.grids import uniform


@dataclass(frozen=True)
class Mimicry:
    """Makes clean samples resemble a shifted set.

    Inputs are (samples, channels, *grid), or a table's rows, whose columns are channels.
    """

    clean_mean: Tensor
    shifted_mean: Tensor
    gain: Tensor
    """At each frequency, the shifted set's amplitude over the clean one's."""

    @classmethod
    def of(cls, clean: Tensor, shifted: Tensor) -> "Mimicry":
        """Measure the channels' means and the amplitude spectra of both sets."""
        clean_mean, shifted_mean = _channel_means(clean), _channel_means(shifted)
        clean_amplitude = _amplitude(clean - clean_mean)
        shifted_amplitude = _amplitude(shifted - shifted_mean)
        return cls(clean_mean, shifted_mean, (shifted_amplitude + 1e-6) / (clean_amplitude + 1e-6))

    def __call__(self, clean: Tensor, shifted: Tensor) -> Tensor:
        """Return `clean` with the mean and the spectrum of the shifted set.

        What the shift lacks is filtered out. What it adds is either amplified from the sample
        itself, or taken from a sample of `shifted`, as noise would be.
        """
        donors = shifted[torch.randint(len(shifted), (len(clean),))] - self.shifted_mean
        amplified = uniform(clean) < 0.3
        clean_gain = torch.where(amplified, self.gain, self.gain.clamp(max=1))
        donor_gain = (1 - (clean_gain / self.gain).square()).clamp(min=0).sqrt()
        mixed = clean_gain * _spectrum(clean - self.clean_mean) + donor_gain * _spectrum(donors)
        if clean.ndim > 2:
            mixed = torch.fft.irfftn(mixed, clean.shape[2:])
        return mixed + self.shifted_mean


def _channel_means(samples: Tensor) -> Tensor:
    return samples.mean((0, *range(2, samples.ndim)), keepdim=True)


def _amplitude(samples: Tensor) -> Tensor:
    """Return the root mean square of the samples' spectra, at each frequency."""
    return _spectrum(samples).abs().square().mean(0).sqrt()


def _spectrum(values: Tensor) -> Tensor:
    """Return the Fourier transform over the grid. A table has no grid, and stays as it is."""
    return torch.fft.rfftn(values, values.shape[2:]) if values.ndim > 2 else values
