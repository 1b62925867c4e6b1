"""Clean samples, given the mean and the power spectrum of a shifted set."""

from dataclasses import dataclass

import torch
from torch import Tensor

from selfhealing.plugins.feedback.disturbances.grids import uniform


@dataclass(frozen=True)
class Mimicry:
    """Inputs are (samples, channels, *grid), or a table's rows, whose columns are channels."""

    clean_mean: Tensor
    shifted_mean: Tensor
    gain: Tensor
    """At each frequency, the shifted set's amplitude over the clean one's."""

    @classmethod
    def of(cls, clean: Tensor, shifted: Tensor) -> "Mimicry":
        means = [each.mean((0, *range(2, each.ndim)), keepdim=True) for each in (clean, shifted)]
        before, after = (
            _spectrum(each - mean).abs().square().mean(0).sqrt()
            for each, mean in zip((clean, shifted), means, strict=True)
        )
        return cls(means[0], means[1], (after + 1e-6) / (before + 1e-6))

    def __call__(self, clean: Tensor, shifted: Tensor) -> Tensor:
        """What the shift lacks is filtered out. What it adds is either amplified from the sample
        itself, or taken from a sample of `shifted`, as noise would be."""
        lent = shifted[torch.randint(len(shifted), (len(clean),))] - self.shifted_mean
        own = (self.gain * (uniform(clean) < 0.3)).maximum(self.gain.clamp(max=1))
        added = (1 - (own / self.gain).square()).clamp(min=0).sqrt()
        mixed = own * _spectrum(clean - self.clean_mean) + added * _spectrum(lent)
        if clean.ndim > 2:
            mixed = torch.fft.irfftn(mixed, clean.shape[2:])
        return mixed + self.shifted_mean


def _spectrum(values: Tensor) -> Tensor:
    return torch.fft.rfftn(values, values.shape[2:]) if values.ndim > 2 else values
