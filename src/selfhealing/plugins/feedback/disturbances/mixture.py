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

_LEAST_STRENGTH = 0.3
"""A sample's strength is drawn from this to 1."""
_FURTHER_STRENGTH = 0.7
"""The factor on the strength of any family but the sample's main one."""
_FURTHER_FAMILIES = 0.7
"""How many families a sample meets beside its main one, on average."""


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
    channels: Literal["first", "last", "none"] | None = None
    """Where the channels are: `none` is for recordings of shape (samples, time). The default is
    what `heal` finds the model to take, or else what the shape shows."""

    def apply(self, inputs: Tensor, bounds: Bounds) -> Tensor:
        channels = self.channels or apparent_channels(inputs)
        x = inputs.float()
        low, high = bounds or _value_range(x)
        if channels == "none":  # its positions aren't columns, with a range for each
            low, high = torch.as_tensor(low).min(), torch.as_tensor(high).max()
        span = torch.as_tensor(high - low).to(x).clamp(min=1e-12)
        x = (x - low) / span
        if channels == "last":
            x = self._damaged(x.movedim(-1, 1)).movedim(1, -1)
        else:
            x = self._damaged(x[:, None])[:, 0] if channels == "none" else self._damaged(x)
        return (x * span + low).to(inputs.dtype)

    def _damaged(self, x: Tensor) -> Tensor:
        """Damage each sample, from 0 to 1, by one main family and perhaps some further ones."""
        shape = x.shape
        on_grid = 2 < x.ndim <= 5 and shape[2:].numel() > 1
        known = grids.FAMILIES if on_grid else columns.FAMILIES
        for name in set(self.without) - known.keys():
            raise unknown("family of disturbances", name, known)
        families = [family for name, family in known.items() if name not in self.without]
        if not families:
            raise InputError("without leaves no family of disturbances")
        x = x.contiguous() if on_grid else x.reshape(len(x), -1)
        main = torch.randint(len(families), (len(x),), device=x.device)
        for index in torch.randperm(len(families)).tolist():
            further = torch.rand_like(main, dtype=x.dtype) < _FURTHER_FAMILIES / len(families)
            strength = grids.uniform(x, _LEAST_STRENGTH) * self.strength
            strength[main != index] *= _FURTHER_STRENGTH
            rows = (main == index) | further
            if not rows.any():
                continue
            if on_grid:
                x[rows] = families[index](x[rows], strength[rows]).clamp(0, 1)
            elif len(x) > 1:  # a column's spread comes from all the rows
                x[rows] = families[index](x, strength)[rows].clamp(0, 1)
        return x.reshape(shape)


def _value_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lowest and highest value of each column of a table, or else of the whole batch."""
    if x.ndim == 2:
        return x.amin(0), x.amax(0)
    return x.min(), x.max()
