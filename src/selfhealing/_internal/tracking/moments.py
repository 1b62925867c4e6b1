"""Running moments of the states at one site, in memory that doesn't grow with the samples."""

from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor

from selfhealing._internal.torch.precision import at_least_single
from selfhealing.api.control import real_positions

_FEWEST_ROWS, _MOST_VALUES = 8192, 2**20
"""Of one batch's positions, a site takes this many, or enough for this many values."""
_USUAL, _OUTLIER = 0.9, 3.0
"""An outlier is larger than this quantile of the rows, times this factor."""


@dataclass(frozen=True)
class StateErrors:
    """Moments of a state x and of its error e. Without mixing, each matrix is only its diagonal."""

    rows: int
    mean: Tensor
    covariance: Tensor
    error_mean: Tensor
    error_variance: Tensor
    cross: Tensor
    """The covariance of e, by row, with x, by column."""


class Moments:
    """Sums that are centred on the first batch, so that a large mean costs no precision."""

    def __init__(self, mixing: bool) -> None:
        self.mixing = mixing
        """Whether to keep the products of different features."""
        self.rows = 0
        self._centres: list[Tensor] = []
        self._sums: list[Tensor] = []

    def add(self, states: Tensor, errors: Tensor | None = None) -> None:
        """Take in (rows, features) of states, and perhaps their errors."""
        parts = [states] if errors is None else [states, errors]
        self._centres = self._centres or [part.mean(0) for part in parts]
        x, *others = (part - centre for part, centre in zip(parts, self._centres, strict=True))
        sums = [x.sum(0), self._products(x, x)]
        for e in others:
            sums += [e.sum(0), e.square().sum(0), self._products(e, x)]
        self._sums = [*map(torch.add, sums, self._sums)] if self._sums else sums
        self.rows += len(states)

    def of_states(self) -> tuple[Tensor, Tensor]:
        """Return the states' mean and covariance, in double precision on the CPU."""
        x, xx = self._averages(0, 1)
        return x + self._centres[0].cpu(), xx - self._products(x[None], x[None])

    def of_errors(self) -> StateErrors:
        x, e, ee, ex = self._averages(0, 2, 3, 4)
        cross = ex - self._products(e[None], x[None])
        mean, covariance = self.of_states()
        return StateErrors(
            self.rows, mean, covariance, e + self._centres[1].cpu(), ee - e.square(), cross
        )

    def _averages(self, *indices: int) -> list[Tensor]:
        return [self._sums[index].cpu().double() / self.rows for index in indices]

    def _products(self, left: Tensor, right: Tensor) -> Tensor:
        return left.T @ right if self.mixing else (left * right).sum(0)


def some_positions(state: Tensor, *others: Tensor) -> list[Tensor]:
    """Return the same random positions of each state, as (rows, features), without padding."""
    count, length, features = state.shape
    real, most = real_positions(state), max(_FEWEST_ROWS, _MOST_VALUES // features)
    places = torch.randint(count * length, (most,)) if count * length > 4 * most else None
    places = (torch.randperm(count * length)[:most] if places is None else places).to(state.device)
    samples, positions = places // length, places % length
    kept = real[samples, positions]
    dtype = at_least_single(state.dtype)
    return [part[samples[kept], positions[kept]].to(dtype) for part in (state, *others)]


def typical_rows(*parts: Tensor) -> list[Tensor]:
    """Leave out each row that is far larger than most, in any of `parts`.

    A transformer has a few tokens with huge states, which would decide a regression for all others.
    """
    sizes = torch.stack([part.norm(dim=1) for part in parts])
    usual = sizes.kthvalue(ceil(_USUAL * sizes.shape[1]), keepdim=True).values
    is_outlier = ((sizes > _OUTLIER * usual) & (usual > 0) & sizes.isfinite()).any(0)
    return [part[~is_outlier] for part in parts] if is_outlier.any() else list(parts)


def diagonal(moment: Tensor) -> Tensor:
    """Return the diagonal of a moment that may be only that already."""
    return moment.diagonal() if moment.ndim == 2 else moment


def transport(source: Tensor, target: Tensor) -> Tensor:
    """Return the linear map that turns one covariance into the other, and moves points least."""
    root, inverse_root = _power(source, 0.5), _power(source, -0.5)
    return inverse_root @ _power(root @ target @ root, 0.5) @ inverse_root


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    power: Tensor = (vectors * values.clamp(min=1e-100) ** exponent) @ vectors.T
    return power
