"""What linear embeddings share: options, streamed moments and leading directions."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from pydantic import Field, model_validator
from torch import Tensor

from selfhealing.api.control import Site
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin

MOST_DIMENSIONS = 8192
"""A float64 Gram matrix of this order takes 512 MiB."""
_PIECE_VALUES = 2**21
"""Values summed at a time, so that their float64 copy stays small beside the model's states."""
_MOST_FOLDED = 512
"""Up to this order, a wide basis is quicker to apply as the one matrix VVᵀ."""


def check_dimensions(count: int, site: str, advice: str) -> None:
    """Refuse a basis in more than `MOST_DIMENSIONS` dimensions."""
    if count > MOST_DIMENSIONS:
        raise InputError(
            f"the site {site!r} needs a basis in {count} dimensions, "
            f"and the limit is {MOST_DIMENSIONS}: {advice}"
        )


def check_positions(state: Tensor, site: Site) -> None:
    """Refuse a state with another number of positions than the site was fitted on."""
    if state.shape[1] != site.positions:
        raise InputError(
            f"the site {site.name!r} was fitted on {site.positions} positions, not "
            f'{state.shape[1]}: for inputs of varying size, use pca with over = "features"'
        )


class Linear(Plugin):
    """The options that linear embeddings share."""

    rank: Any = None
    variance: Number | None = Field(default=None, gt=0, le=1)
    """The share of the spectrum to keep. With neither this nor `rank`, `heal` chooses it."""
    centred: bool = True
    """Whether the subspace passes through the mean state, or else through zero."""

    @model_validator(mode="after")
    def _check_rank_or_variance(self) -> "Linear":
        if self.rank is not None and self.variance is not None:
            raise ValueError("give rank or variance, not both")
        return self

    @property
    def sized(self) -> bool:
        return self.rank is not None or self.variance is not None

    def share_apart(self) -> tuple["Linear", float]:
        """Return the embedding and its `variance` apart, so that one fit serves any share."""
        return self.model_copy(update={"variance": None}), self.variance or 1.0


class Moments:
    """The mean of a stream and Gram matrices about it, in float64 on the CPU.

    `unfold` maps samples to the matrices G = AAᵀ is taken of. Sums are kept about the first
    batch's mean, which avoids cancellation when the mean is far from zero.
    """

    def __init__(self, unfold: Callable[[Tensor], list[Tensor]], centred: bool) -> None:
        self._unfold, self._centred = unfold, centred
        self._count = 0
        self._grams: list[Tensor] = []
        self._origin = self._total = torch.zeros(())

    def update(self, samples: Tensor) -> None:
        samples = samples.cpu()
        # Without centring, the factor `_centred` keeps the origin and the total at zero.
        if not self._count:
            self._origin = samples.mean(0, dtype=torch.float64) * self._centred
        for piece in samples.split(max(1, _PIECE_VALUES // samples[0].numel())):
            shifted = piece.double() - self._origin
            matrices = self._unfold(shifted)
            if not self._grams:
                self._grams = [matrix.new_zeros(len(matrix), len(matrix)) for matrix in matrices]
            for gram, matrix in zip(self._grams, matrices, strict=True):
                gram.addmm_(matrix, matrix.T)
            self._total = self._total + shifted.sum(0) * self._centred
            self._count += len(piece)

    @property
    def mean(self) -> Tensor:
        return self._origin + self._total / self._count

    @cached_property
    def _spectra(self) -> list[tuple[Tensor, Tensor]]:
        """Each mode's eigenvalues and eigenvectors about the mean, the largest first."""
        shifts = self._unfold(self._total[None])
        for gram, shift in zip(self._grams, shifts, strict=True):
            gram.addmm_(shift, shift.T, alpha=-1 / self._count)
        pairs = [torch.linalg.eigh(gram) for gram in self._grams]
        self._grams.clear()
        return [(values.flip(0).clamp(min=0), vectors.flip(1)) for values, vectors in pairs]

    def basis(self, mode: int, rank: int | None, share: float, power: float = 1.0) -> Tensor:
        """Return the leading directions of one mode, as columns. This ends the stream."""
        return leading_directions(*self._spectra[mode], rank, share, power)


def leading_directions(
    values: Tensor, vectors: Tensor, rank: int | None, share: float, power: float
) -> Tensor:
    """Return the first `rank` eigenvectors.

    Without a `rank`, they are the fewest whose eigenvalues, raised to `power`, sum to `share` of
    the whole. A share of 1 keeps every direction, so it changes no state.
    """
    if rank is None and share < 1:
        summed = values.cpu().pow(power).cumsum(0)
        rank = int((summed < share * summed[-1]).sum()) + 1
    return vectors[:, :rank].clone()


def project_last(values: Tensor, basis: Tensor) -> Tensor:
    """Return values·V·Vᵀ on the last axis of a 3-D tensor, in the tensor's own memory layout."""
    size, rank = basis.shape
    if rank == size:
        return values
    one_matrix_is_quicker = 2 * rank > size and size <= _MOST_FOLDED
    factors = [basis @ basis.T] if one_matrix_is_quicker else [basis, basis.T]
    for factor in factors:
        if values.stride(1) == 1 and values.shape[1] > 1:
            values = torch.bmm(factor.T.expand(values.shape[0], -1, -1), values.mT).mT
        else:
            values = values @ factor
    return values
