"""A corruption that damages each sample in a random way of its own."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from selfhealing.api.errors import InputError, unknown
from selfhealing.api.layout import apparent_channels
from selfhealing.api.options import Number, Plugin
from selfhealing.api.threat import Bounds
from selfhealing.plugins.feedback.disturbances import columns, grids

_LEAST_STRENGTH, _SECOND_STRENGTH = 0.3, 0.7
_FURTHER_FAMILIES = 0.7
"""How many a sample meets beside its main one, on average."""


class Disturbances(Plugin):
    """Pictures and signals meet noise, filters, tone, veils, warps, random networks and lossy
    coding. The rows of a table meet noise, drift, and stuck or swapped cells.

    None of them is one of the common corruptions, though some resemble those. The families are:

    - Pictures, volumes and signals, as (samples, channels, ...): `noise`, `lowpass`, `kernel`,
      `tone`, `overlay`, `warp`, `network`, `sparsify`.
    - Rows of a table: `noise`, `gain`, `dropout`, `swap`.
    """

    strength: Number = Field(default=1.0, gt=0, le=4)
    """Scales every family."""
    without: tuple[str, ...] = ()
    """Families to leave out. On grids: noise, lowpass, kernel, tone, overlay, warp, network and
    sparsify. On tables: noise, gain, dropout and swap."""
    channels: Literal["first", "last"] | None = None
    """The default is what `heal` finds the model to take, or else what the shape shows."""

    def apply(self, inputs: Tensor, bounds: Bounds) -> Tensor:
        last = (self.channels or apparent_channels(inputs)) == "last"
        x = inputs.float()
        low, high = bounds or ((x.amin(0), x.amax(0)) if x.ndim == 2 else x.aminmax())
        span = torch.as_tensor(high - low).to(x).clamp(min=1e-12)
        x = (x - low) / span
        x = self._damaged(x.movedim(-1, 1)).movedim(1, -1) if last else self._damaged(x)
        return (x * span + low).to(inputs.dtype)

    def _damaged(self, x: Tensor) -> Tensor:
        shape, on_grid = x.shape, 2 < x.ndim <= 5 and x.shape[2:].numel() > 1
        known = grids.FAMILIES if on_grid else columns.FAMILIES
        for name in set(self.without) - known.keys():
            raise unknown("family of disturbances", name, known)
        if not (families := [each for name, each in known.items() if name not in self.without]):
            raise InputError("without leaves no family of disturbances")
        x = x.contiguous() if on_grid else x.flatten(1)
        main = torch.randint(len(families), (len(x),), device=x.device)
        for index in torch.randperm(len(families)).tolist():
            further = torch.rand_like(main, dtype=x.dtype) < _FURTHER_FAMILIES / len(families)
            strength = grids.uniform(x, _LEAST_STRENGTH) * self.strength
            strength[main != index] *= _SECOND_STRENGTH
            if (rows := (main == index) | further).any():
                if on_grid:
                    x[rows] = families[index](x[rows], strength[rows]).clamp(0, 1)
                elif len(x) > 1:  # a column's spread comes from all the rows
                    x[rows] = families[index](x, strength)[rows].clamp(0, 1)
        return x.reshape(shape)
