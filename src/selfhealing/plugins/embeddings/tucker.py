"""Tucker decomposition by higher-order SVD (the dissertation's Algorithm 2), streamed.

The left singular vectors of a mode's unfolding are the eigenvectors of its Gram matrix, and Gram
matrices add up over batches.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import tensorly
from pydantic import Field
from torch import Tensor, nn

from selfhealing._internal.torch.precision import rounded
from selfhealing.api.control import PositionProjection, Site
from selfhealing.api.errors import InputError
from selfhealing.plugins.embeddings.pca import Subspace
from selfhealing.plugins.embeddings.spectrum import (
    Linear,
    Moments,
    check_dimensions,
    check_positions,
    leading,
)
from selfhealing.plugins.embeddings.tokens import TokenGram, TokenSubspace

_MOST_JOINT_POSITIONS = 1024
"""A basis over more positions at once would cost more than the layer that it follows."""
_Rank = Annotated[int, Field(ge=0)]


class Tucker(Linear):
    """A subspace per mode. Past 1,024 positions, each axis of the grid is a mode of its own.

    It is Algorithm 2, on a stream of states, with at most 8,192 dimensions in each mode. On texts,
    `modes = "all"` adds the token mode as a second, uncentred step. That is for encoders only, and
    tokens past the longest fitted text pass unchanged.
    """

    rank: _Rank | tuple[_Rank, _Rank] | None = None
    """Directions to keep in every mode, or a pair (positions, features)."""
    measure: Literal["variance", "singular-values"] = "variance"
    """What `variance` is a share of. The dissertation keeps 99% of the summed singular values."""
    modes: Literal["auto", "features", "all"] = "auto"
    """`auto` is all modes, except on texts, where the token mode must be asked for."""

    def start(self, site: Site) -> "_ModesFit | _FeatureFit":
        if site.causal and self.modes == "all":
            raise InputError("the token mode mixes later tokens in, which a decoder must not see")
        apart = site.tokens or self.modes == "features"
        check_dimensions(site.features if apart else max(_modes(site)), site.name, "leave it out")
        return _FeatureFit(self, site) if apart else _ModesFit(self, site)

    def restore(self, site: Site, tensors: Mapping[str, Tensor]) -> nn.Module:
        if "basis" in tensors:
            return (TokenSubspace if "tokens" in tensors else Subspace)(site, **tensors)
        bases = [tensors[f"basis{mode}"] for mode in range(len(_modes(site)))]
        return ModeSubspaces(site, tensors["mean"], bases)

    def size(self, features: bool, share: float) -> tuple[int | None, float, float]:
        """One mode's rank, share of the spectrum, and power of the eigenvalues."""
        rank = self.rank[features] if isinstance(self.rank, tuple) else self.rank
        return rank, self.variance or share, 1.0 if self.measure == "variance" else 0.5


class ModeSubspaces(PositionProjection):
    """μ + (x − μ) ×₁ V₁V₁ᵀ ×₂ V₂V₂ᵀ ..., with the features as the last mode."""

    mean: Tensor

    def __init__(self, site: Site, mean: Tensor, bases: Sequence[Tensor]) -> None:
        super().__init__()
        self.site = site
        self.register_buffer("mean", mean)
        for mode, basis in enumerate(bases):
            self.register_buffer(f"basis{mode}", basis.contiguous())

    @property
    def bases(self) -> list[Tensor]:
        return [self.get_buffer(f"basis{mode}") for mode in range(self.mean.ndim)]

    @property
    def basis(self) -> Tensor:  # type: ignore[override]
        """That of the features."""
        return self.bases[-1]

    @property
    def idle(self) -> bool:
        """Whether it keeps every direction of every mode, and so changes no state."""
        return all(basis.shape[1] == len(basis) for basis in self.bases)

    def across(self, state: Tensor) -> Tensor:
        return self._projected(state, self.bases[:-1])

    def forward(self, state: Tensor) -> Tensor:
        return self._projected(state, self.bases)

    def _projected(self, state: Tensor, bases: Sequence[Tensor]) -> Tensor:
        values = _by_mode(state, self.site) - self.mean
        cut = [(axis, v) for axis, v in enumerate(bases, 1) if v.shape[1] < len(v)]
        for axis, factor in [*cut, *((axis, basis.T) for axis, basis in cut)]:
            values = (values.movedim(axis, -1) @ factor).movedim(-1, axis)
        return (values + self.mean).reshape(state.shape)

    def extra_repr(self) -> str:
        ranks = tuple(basis.shape[1] for basis in self.bases)
        return f"{self.site.name}: ranks {ranks} of {tuple(self.mean.shape)}"


class _ModesFit:
    def __init__(self, options: Tucker, site: Site) -> None:
        self._options, self._site = options, site
        self._moments = Moments(_unfoldings, options.centred)

    def update(self, state: Tensor) -> None:
        self._like = state.new_zeros(())
        self._moments.update(_by_mode(state, self._site))

    def projection(self, share: float) -> nn.Module:
        last = len(_modes(self._site)) - 1
        bases = [
            self._moments.basis(mode, *self._options.size(mode == last, share))
            for mode in range(last + 1)
        ]
        mean, *bases = (rounded(each, self._like) for each in (self._moments.mean, *bases))
        return ModeSubspaces(self._site, mean, bases)


class _FeatureFit:
    """The feature mode, on any number of positions, and for texts perhaps the token mode."""

    def __init__(self, options: Tucker, site: Site) -> None:
        self._options, self._site = options, site
        self._moments = Moments(_unfoldings, options.centred)
        self._tokens = TokenGram(site.positions) if options.modes == "all" else None

    def update(self, state: Tensor) -> None:
        self._like = state.new_zeros(())
        self._moments.update(state.flatten(0, 1))
        if self._tokens is not None:
            self._tokens.update(state)

    def projection(self, share: float) -> nn.Module:
        basis = self._moments.basis(0, *self._options.size(True, share))
        tensors = {"mean": self._moments.mean, "basis": basis.contiguous()}
        if self._tokens is not None:
            values, vectors = self._tokens.spectrum()
            tensors["tokens"] = leading(values, vectors, *self._options.size(False, share))
        tensors = {name: rounded(each, self._like) for name, each in tensors.items()}
        return self._options.restore(self._site, tensors)


def _unfoldings(samples: Tensor) -> list[Tensor]:
    with tensorly.backend_context("pytorch", local_threadsafe=True):
        return [tensorly.unfold(samples, mode) for mode in range(1, samples.ndim)]


def _modes(site: Site) -> tuple[int, ...]:
    joint = site.positions <= _MOST_JOINT_POSITIONS
    return (site.positions, site.features) if joint else (*site.grid, site.features)


def _by_mode(state: Tensor, site: Site) -> Tensor:
    check_positions(state, site)
    return state.reshape(state.shape[0], *_modes(site))
