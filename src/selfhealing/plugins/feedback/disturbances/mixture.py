"""A corruption that damages each sample in a random way of its own."""

from collections.abc import Callable
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from selfhealing.api.errors import InputError, unknown
from selfhealing.api.layout import apparent_channels
from selfhealing.api.options import Number, Plugin
from selfhealing.api.threat import Bounds
from selfhealing.plugins.feedback.disturbances import (
    columns,
    faults,
    grids,
    pictures,
    signals,
    variations,
)

Family = Callable[[Tensor, Tensor], Tensor]
_LEAST_STRENGTH = 0.3
"""A sample's strength is drawn from this to 1."""
_FURTHER_STRENGTH = 0.7
"""The factor on the strength of any family but the sample's main one."""
_FURTHER_FAMILIES = 0.7
"""How many families a sample meets beside its main one, on average."""
_WEIGHTS = {1: dict.fromkeys(signals.FAMILIES, 3), 2: {"noise": 3, "warp": 2}}
"""By the number of position axes, the families that are met more often than once in a round."""
_HEADROOM = 3
"""A signal is damaged within a range of this many times its own peak."""


class Disturbances(Plugin):
    """Pictures and signals meet noise, filters, tone, veils, warps, random networks and lossy
    coding. The rows of a table meet noise, drift, and stuck or swapped cells.

    None of them is one of the common corruptions, though some resemble those. The families are:

    - Pictures, volumes and signals, as (samples, channels, ...): `noise`, `lowpass`, `kernel`,
      `tone`, `overlay`, `warp`, `network`, `sparsify`.
    - Pictures also: `outliers`, `interference`, `smear`, `cells`, `rounding`, `marks`. A larger
      picture meets coarser and stronger damage, up to a side of 256.
    - Signals also: `equaliser`, `background`, `distortion`, `echo`. A signal's damage is in
      proportion to its own peak, since one recording may be far louder than the next.
    - Rows of a table: `noise`, `gain`, `dropout`, `swap`.
    """

    strength: Number = Field(default=1.0, gt=0, le=4)
    """Scales every family."""
    without: tuple[str, ...] = ()
    """Families to leave out."""
    channels: Literal["first", "last", "none"] | None = None
    """Where the channels are: `none` is for (samples, time) and (samples, height, width).
    The default is what `heal` finds the model to take, or else what the shape shows."""

    def apply(self, inputs: Tensor, bounds: Bounds) -> Tensor:
        channels, x = self.channels or apparent_channels(inputs), inputs.float()
        if channels == "none":
            with_channel = self.model_copy(update={"channels": "first"})
            return with_channel.apply(inputs[:, None], bounds)[:, 0]
        axis = -1 if channels == "last" else min(1, x.ndim - 1)
        if x.ndim == 3 and x.movedim(axis, 1).shape[2] > 1:
            return self._damaged_signals(x.movedim(axis, 1)).movedim(1, axis).to(inputs.dtype)
        low, high = bounds or _value_range(x)
        span = torch.as_tensor(high - low).to(x).clamp(min=1e-12)
        x = (x - low) / span
        x = self._damaged(x.movedim(-1, 1)).movedim(1, -1) if axis == -1 else self._damaged(x)
        return (x * span + low).to(inputs.dtype)

    def families(self, axes: int) -> dict[str, Family]:
        """Return the families for inputs with this many position axes."""
        if not axes:
            return dict(columns.FAMILIES)
        further = {1: signals.FAMILIES, 2: pictures.FAMILIES}.get(axes, {})
        return {**grids.FAMILIES, **further}

    def _damaged_signals(self, x: Tensor) -> Tensor:
        mean = x.mean(2, keepdim=True)
        span = _HEADROOM * (x - mean).abs().amax(2, keepdim=True).clamp(min=1e-12)
        return mean + span * (self._damaged(0.5 + (x - mean) / span) - 0.5)

    def _damaged(self, x: Tensor) -> Tensor:
        """Damage each sample, from 0 to 1, by one main family and perhaps some further ones."""
        shape = x.shape
        on_grid = 2 < x.ndim <= 5 and shape[2:].numel() > 1
        families, shares = self._chosen(x.ndim - 2 if on_grid else 0)
        x = x.contiguous() if on_grid else x.reshape(len(x), -1)
        main = shares.multinomial(len(x), replacement=True).to(x.device)
        for index in torch.randperm(len(families)).tolist():
            further = torch.rand_like(main, dtype=x.dtype) < _FURTHER_FAMILIES * shares[index]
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

    def _chosen(self, axes: int) -> tuple[list[Family], Tensor]:
        """Return the families that aren't left out, and the share of the samples for each."""
        known = self.families(axes)
        for name in set(self.without) - known.keys():
            raise unknown("family of disturbances", name, known)
        names = [name for name in known if name not in self.without]
        if not names:
            raise InputError("without leaves no family of disturbances")
        weights = torch.tensor([_WEIGHTS.get(axes, {}).get(name, 1) for name in names])
        return [known[name] for name in names], weights / weights.sum()


class Faults(Disturbances):
    """Damage that the controller doesn't practise on, from which its dead band learns."""

    def families(self, axes: int) -> dict[str, Family]:
        return dict(faults.ON_GRIDS if axes else faults.ON_COLUMNS)


class Variations(Disturbances):
    """Changes to a picture that are no damage."""

    def _damaged(self, x: Tensor) -> Tensor:
        return variations.varied(x).clamp(0, 1)


def _value_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lowest and highest value of each column of a table, or else of the whole batch."""
    if x.ndim == 2:
        return x.amin(0), x.amax(0)
    return x.min(), x.max()
