"""The part of feedback's law that adapts to a lasting shift: a gate, and a repair behind it.

The gate is a small network that tells shifted samples from others by their errors at the inputs.
A sample that it passes gets no feedback. If the shift has a named cause, that is undone. Otherwise
a picture gets the corrections that were chosen for the whole stream, and each feature of the state
x at each inner site becomes

    x ← m + (s / s') T (x − m')

where m and s are its mean and deviation on clean data, and m' and s' those on shifted data. At a
narrow map, T restores the features' correlations too. Elsewhere it is left out, which after a batch
normalisation is batch-norm adaptation (Schneider et al., 2020). But the map is fixed once it is
fitted: no state is kept, and no sample affects another.
"""

from collections.abc import Sequence
from typing import Annotated

import torch
from torch import Tensor, nn

from selfhealing._internal.registry.fields import Built
from selfhealing.api.cause import Cause
from selfhealing.api.control import Site, input_grid
from selfhealing.api.correction import Correction
from selfhealing.api.options import Options
from selfhealing.plugins.feedback.corrections.chain import Correctors, on_rows
from selfhealing.plugins.feedback.detector import Oddness


class Shift(Options):
    """What is done to a shifted sample's input."""

    cause: Annotated[Cause, Built("cause")] | None = None
    corrections: tuple[Annotated[Correction, Built("correction")], ...] = ()


class FeatureMap(nn.Module):
    """Scales and shifts each feature of a state, after any mixing of them."""

    mixing: Tensor | None
    scale: Tensor
    offset: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mixing", None)
        self.register_buffer("scale", torch.ones(features))
        self.register_buffer("offset", torch.zeros(features))

    def forward(self, state: Tensor) -> Tensor:
        return torch.addcmul(self.offset, mixed(state, self.mixing), self.scale)


def mixed(state: Tensor, matrix: Tensor | None) -> Tensor:
    """Return `state @ matrix`, in the state's own layout, which then needs no copy."""
    if matrix is None:
        return state
    matrix = matrix.to(state.dtype)
    if state.stride(2) == 1:
        return state @ matrix
    return torch.bmm(matrix.T.expand(state.shape[0], -1, -1), state.mT).mT


class Alignment(nn.Module):
    """The gate, and each site's map. A new one passes no sample."""

    edge: Tensor

    def __init__(self, sites: Sequence[Site], error_sizes: Sequence[int], shift: Shift) -> None:
        super().__init__()
        self.site, self.shift = sites[0], shift
        self.correctors: Correctors | None = None
        if shift.corrections:
            self.correctors = Correctors(shift.corrections, sites[0].features, error_sizes[0])
        self.maps = nn.ModuleList(FeatureMap(site.features) for site in sites)
        self.gate = Oddness(error_sizes)
        self.register_buffer("edge", torch.tensor(torch.inf))

    def forward(self, errors: Tensor) -> Tensor:
        """Return which samples are aligned. One whose errors overflowed isn't, unless all are."""
        odds = self.gate.log_odds(errors)
        return ((odds > self.edge) & odds.isfinite()) | (self.edge == -torch.inf)

    def repaired_input(self, state: Tensor, errors: Tensor, rows: Tensor) -> Tensor:
        """Return the first site's state with the cause undone, or with `rows` corrected."""
        if self.shift.cause is not None:
            return self.shift.cause.undone_at(self.site, state)
        if (correctors := self.correctors) is None:
            return state

        def corrected(pictures: Tensor, their_errors: Tensor) -> list[Tensor]:
            for corrector in correctors.all:
                pictures = corrector(pictures, their_errors).clamp(0, 1)
            return [pictures]

        pictures = correctors.pictures(state, input_grid(self.site))
        return correctors.state(on_rows(rows.flatten(), corrected, [pictures], errors)[0])
