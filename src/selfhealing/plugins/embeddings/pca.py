"""Principal component analysis: the projection is μ + VVᵀ(x − μ)."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field
from torch import Tensor, nn

from selfhealing._internal.torch.precision import rounded
from selfhealing.api.control import LinearProjection, Site
from selfhealing.api.errors import InputError
from selfhealing.plugins.embeddings.spectrum import (
    Linear,
    Moments,
    check_dimensions,
    check_positions,
    project_last,
)

_MOST_WHOLE = 4096
"""The eigenvectors of a larger state would take minutes to find."""


class PCA(Linear):
    """The affine subspace that holds most of the clean states' variance.

    It spans the whole state or, past 4,096 values, the features at each position, up to 8,192
    dimensions. The data is read as a stream, so memory doesn't grow with the number of samples.
    """

    rank: int | None = Field(default=None, ge=0)
    """Directions to keep at each site, or all that a smaller site has."""
    over: Literal["auto", "state", "features"] = "auto"
    """Fit each sample's whole state, or the features at each position. `auto` takes the whole
    state up to 4,096 values, except for tokens, whose number may change."""

    def start(self, site: Site) -> "_PCAFit":
        whole = self._spans_whole_state(site)
        if whole and site.tokens:
            raise InputError('texts differ in length, so pca takes over = "features" on them')
        advice = 'use over = "features", or the tucker embedding' if whole else "leave it out"
        check_dimensions(site.size if whole else site.features, site.name, advice)
        return _PCAFit(self, site, whole)

    def restore(self, site: Site, tensors: Mapping[str, Tensor]) -> nn.Module:
        return Subspace(site, tensors["mean"], tensors["basis"])

    def _spans_whole_state(self, site: Site) -> bool:
        if self.over != "auto":
            return self.over == "state"
        has_tokens = len(site.grid) == 1 and site.name != "input"
        return site.size <= _MOST_WHOLE and not has_tokens


class Subspace(LinearProjection):
    """Projects onto mean + span(basis): whole states, or the features at each position."""

    def __init__(self, site: Site, mean: Tensor, basis: Tensor) -> None:
        super().__init__()
        self.site = site
        self.register_buffer("mean", mean)
        self.register_buffer("basis", basis)

    def forward(self, state: Tensor) -> Tensor:
        rows = _rows(state, self.site, whole=len(self.mean) != self.site.features)
        offset = self.mean - self.basis @ (self.mean @ self.basis)
        return (project_last(rows, self.basis) + offset).reshape(state.shape)

    def extra_repr(self) -> str:
        return f"{self.site.name}: rank {self.basis.shape[1]} of {len(self.basis)}"


class _PCAFit:
    def __init__(self, options: PCA, site: Site, whole: bool) -> None:
        self._options, self._site, self._spans_whole_state = options, site, whole
        self._moments = Moments(lambda rows: [rows.T], options.centred)

    def update(self, state: Tensor) -> None:
        self._like = state.new_zeros(())
        self._moments.update(_rows(state, self._site, self._spans_whole_state).flatten(0, 1))

    def projection(self, share: float) -> nn.Module:
        basis = self._moments.basis(0, self._options.rank, self._options.variance or share)
        tensors = (
            rounded(tensor, self._like) for tensor in (self._moments.mean, basis.contiguous())
        )
        return Subspace(self._site, *tensors)


def _rows(state: Tensor, site: Site, whole: bool) -> Tensor:
    """Return the vectors that the subspace lies among: one per sample, or one per position."""
    if not whole:
        return state
    check_positions(state, site)
    return state.reshape(state.shape[0], 1, site.size)
