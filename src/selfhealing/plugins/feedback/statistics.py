"""Where the statistics of one sample's state lie, on clean data.

They are each feature's mean and log variance over the positions. At a picture or a signal itself,
the log power in a few frequency bands takes the variance's place. A long signal adds those of its
spectrogram, and a picture with corrections has those of its detail instead.
A vector is its own statistic.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.precision import at_least_single, exact, rounded
from selfhealing.api.control import Site, input_grid, on_grid
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin
from selfhealing.plugins.embeddings.networks import floored_std
from selfhealing.plugins.feedback.detail import detail_statistics, scale_count
from selfhealing.plugins.feedback.spectrogram import filters_for, spectrogram_statistics

_REACHES = (1, 1, 2, 4)
"""Each smooths what the one before it left, along each axis in turn, and so splits off a band."""
_MOST_CORRELATED = 256
"""More statistics than this are only standardised: their covariance would be large and noisy."""
_RIDGE, _FLOOR, _BAND_FLOOR = 0.1, 0.01, 1e-4
"""Added to the correlations' eigenvalues, and to the powers as a share of the variance."""
_SCALE_ROWS = 128
"""The features' scale is taken on at least this many positions, however small the batches are."""


class Measured(NamedTuple):
    error: Tensor
    """(batch, statistics): the whitened distance from clean data, compressed by asinh."""
    mean: Tensor
    """(batch, 1, features). It is that of clean data, for a vector."""
    bands: Tensor | None
    """(batch, bands, features, *grid), in standard deviations."""


class Statistics(Plugin):
    """The mean and covariance of each sample's own statistics."""

    detail: bool | None = None
    """Whether a picture's statistics are those of its detail at several scales, in place of its
    bands' powers. The default is that they are if the controller has corrections."""

    @property
    def sized(self) -> bool:
        return True

    def start(self, site: Site) -> "_Fit":
        if site.tokens:
            raise InputError("statistics are for pictures, signals and tables, not for texts")
        return _Fit(site, self._scales(site))

    def restore(self, site: Site, tensors: Mapping[str, Tensor]) -> nn.Module:
        return CleanStatistics(site, self._scales(site), **tensors)

    def _scales(self, site: Site) -> int:
        return scale_count(site.grid) if self.detail and is_picture(site) else 0


class CleanStatistics(nn.Module):
    """As a projection, it gives each sample the clean mean."""

    mean: Tensor
    std: Tensor
    centre: Tensor
    whitening: Tensor
    filters: Tensor | None
    """The kernels of a long signal's spectrogram. A controller of format 1 has none."""

    def __init__(
        self, site: Site, scales: int, filters: Tensor | None = None, **tensors: Tensor
    ) -> None:
        """With `scales`, the statistics are those of a picture's detail at so many scales."""
        super().__init__()
        self.site, self.scales = site, scales
        self.register_buffer("filters", filters)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def measured(self, state: Tensor) -> Measured:
        values, mean, bands = _statistics(
            self.site, self.scales, state, self.mean, self.std, self.filters
        )
        values = values - self.centre
        error = values @ self.whitening if self.whitening.ndim == 2 else values * self.whitening
        return Measured(error.asinh(), mean, bands)

    def forward(self, state: Tensor) -> Tensor:
        return state + (self.mean - self.measured(state.to(self.mean.dtype)).mean)

    def extra_repr(self) -> str:
        return f"{self.site.name}: {len(self.centre)} statistics"


def is_picture(site: Site) -> bool:
    return site.is_input and len(site.grid) == 2 and min(site.grid) > 1


def band_count(site: Site) -> int:
    """Return the number of frequency bands, which only a picture or a signal itself has."""
    has_bands = site.is_input and site.positions > 1 and len(site.grid) <= 3
    return len(_REACHES) * len(site.grid) if has_bands else 0


def _statistics(
    site: Site, scales: int, state: Tensor, clean_mean: Tensor, std: Tensor, filters: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return each sample's statistics, its mean over the positions, and its bands if it has any."""
    if site.positions == 1:
        return (state.mean(1) - clean_mean) / std, clean_mean[None, None], None
    mean = state.mean(1)
    if scales:
        pictures = state.mT.unflatten(2, input_grid(site)) / std[:, None, None]
        centred = pictures - (mean / std)[..., None, None]  # several times quicker than `var`
        spread = (centred.square().mean((2, 3)) + _BAND_FLOOR).log()
        values = [(mean - clean_mean) / std, spread, detail_statistics(pictures, scales)]
        return torch.cat(values, 1), mean[:, None], None
    if band_count(site):
        bands = frequency_bands(site, state / std)
        powers = bands.flatten(3).square().mean(3).flatten(1) + _BAND_FLOOR
    else:
        bands = None
        powers = (state.square().mean(1) - mean.square()).clamp(min=0) / std.square() + _FLOOR
    further = [] if filters is None else [spectrogram_statistics(state / std, filters)]
    return torch.cat([(mean - clean_mean) / std, powers.log(), *further], 1), mean[:, None], bands


def frequency_bands(site: Site, state: Tensor) -> Tensor:
    """Split an input's state into (batch, bands, features, *grid), from fine to coarse."""
    values = state.mT.unflatten(2, input_grid(site))
    bands = []
    for reach in _REACHES:
        for axis in range(2, values.ndim):
            size = values.shape[axis]
            first, last = values.narrow(axis, 0, 1), values.narrow(axis, size - 1, 1)
            # Not `pad`, which torch's compiler fails on after a correction's `pixel_shuffle`.
            padded = torch.cat([*[first] * reach, values, *[last] * reach], axis)
            sides = padded.narrow(axis, 0, size) + padded.narrow(axis, 2 * reach, size)
            bands.append(band := (values - sides / 2) / 2)
            values = values - band
    return torch.stack(bands, 1)


class _Fit:
    """The first samples set the features' scale, in which all statistics are then summed."""

    def __init__(self, site: Site, scales: int) -> None:
        self._site, self._scales, self._count = site, scales, 0
        self._waiting: list[tuple[Tensor, tuple[int, ...]]] = []
        """The first states, each with its grid."""

    def update(self, state: Tensor) -> None:
        state = state.to(at_least_single(state.dtype))
        if self._count:
            self._add(state)
            return
        # A copy, since the model may go on to change the state in place.
        self._waiting.append((state.clone(), input_grid(self._site)))
        if sum(part.shape[:2].numel() for part, _ in self._waiting) >= _SCALE_ROWS:
            self._set_scale()

    def _set_scale(self) -> None:
        waiting, self._waiting = self._waiting, []
        rows = torch.cat([state.flatten(0, 1) for state, _ in waiting])
        variance = rows.var(0, correction=0)
        self._mean, self._std = rows.mean(0), floored_std(variance)
        if self._site.is_input:  # a table's columns each have their own units
            self._std = variance.sqrt().where(variance > 0, self._std)
        filters = filters_for(self._site)
        self._filters = None if filters is None else filters.to(rows)
        self._sum = self._squares = torch.zeros((), dtype=torch.float64)
        for state, grid in waiting:
            with on_grid(grid):
                self._add(state)

    def _add(self, state: Tensor) -> None:
        values = exact(
            _statistics(self._site, self._scales, state, self._mean, self._std, self._filters)[0]
        )
        correlated = values.shape[1] <= _MOST_CORRELATED
        self._count, self._sum = self._count + len(values), self._sum + values.sum(0)
        self._squares = self._squares + (
            values.T @ values if correlated else values.square().sum(0)
        )

    def projection(self, share: float) -> nn.Module:
        if self._waiting:
            self._set_scale()
        centre, squares = self._sum / self._count, self._squares / self._count
        variance = (squares.diag() if squares.ndim == 2 else squares) - centre.square()
        whitening = (variance.clamp(min=0) + 1e-3).rsqrt()
        if squares.ndim == 2:
            scaled = (squares - centre.outer(centre)) * whitening.outer(whitening)
            values, vectors = torch.linalg.eigh(scaled)
            whitening = whitening[:, None] * (vectors * (values + _RIDGE).rsqrt()) @ vectors.T
        learned = {
            "centre": rounded(centre, self._mean),
            "whitening": rounded(whitening, self._mean),
        }
        return CleanStatistics(
            self._site, self._scales, self._filters, mean=self._mean, std=self._std, **learned
        )
