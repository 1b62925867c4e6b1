"""The part of feedback's law that adapts to a lasting shift: a gate, and a map at each site.

The gate is a small network that tells shifted samples from others by their errors at the inputs.
A sample that it passes gets no feedback. Each feature of its state x at each inner site becomes

    x ← m + (s / s') (x − m')

where m and s are its mean and deviation on clean data, and m' and s' those on shifted data. After a
batch normalisation that is batch-norm adaptation (Schneider et al., 2020), but the map is fixed
once it is fitted: no state is kept, and no sample affects another.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from selfhealing.api.control import Site
from selfhealing.plugins.feedback.detector import Oddness


class FeatureMap(nn.Module):
    """Scales and shifts each feature of a state."""

    scale: Tensor
    offset: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(features))
        self.register_buffer("offset", torch.zeros(features))

    def forward(self, state: Tensor) -> Tensor:
        return torch.addcmul(self.offset, state, self.scale)


class Alignment(nn.Module):
    """The gate, and each site's map. A new one passes no sample."""

    edge: Tensor

    def __init__(self, sites: Sequence[Site], error_sizes: Sequence[int]) -> None:
        super().__init__()
        self.maps = nn.ModuleList(FeatureMap(site.features) for site in sites)
        self.gate = Oddness(error_sizes)
        self.register_buffer("edge", torch.tensor(torch.inf))

    def forward(self, errors: Tensor) -> Tensor:
        """Return which samples are aligned. One whose errors overflowed isn't."""
        odds = self.gate.log_odds(errors)
        return (odds > self.edge) & odds.isfinite()
