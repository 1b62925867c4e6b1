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
    leading_directions,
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
        features_apart = site.tokens or self.modes == "features"
        check_dimensions(
            site.features if features_apart else max(_mode_sizes(site)), site.name, "leave it out"
        )
        return _FeatureFit(self, site) if features_apart else _ModesFit(self, site)

    def restore(self, site: Site, tensors: Mapping[str, Tensor]) -> nn.Module:
        if "basis" in tensors:
            return (TokenSubspace if "tokens" in tensors else Subspace)(site, **tensors)
        bases = [tensors[f"basis{mode}"] for mode in range(len(_mode_sizes(site)))]
        return ModeSubspaces(site, tensors["mean"], bases)

    def truncation(self, features: bool, share: float) -> tuple[int | None, float, float]:
        """Return the rank, the share of the spectrum and the power of the eigenvalues for a mode.

        That is the feature mode, or else a mode of the positions.
        """
        rank = self.rank
        if isinstance(rank, tuple):
            position_rank, feature_rank = rank
            rank = feature_rank if features else position_rank
        power = 1.0 if self.measure == "variance" else 0.5
        return rank, self.variance or share, power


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
        """The basis of the feature mode."""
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
        down = [(axis, basis) for axis, basis in enumerate(bases, 1) if basis.shape[1] < len(basis)]
        up = [(axis, basis.T) for axis, basis in down]
        for axis, factor in down + up:  # to the core tensor and back, in the truncated modes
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
        last = len(_mode_sizes(self._site)) - 1
        bases = [
            self._moments.basis(mode, *self._options.truncation(mode == last, share))
            for mode in range(last + 1)
        ]
        mean, *bases = (rounded(tensor, self._like) for tensor in (self._moments.mean, *bases))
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
        basis = self._moments.basis(0, *self._options.truncation(True, share))
        tensors = {"mean": self._moments.mean, "basis": basis.contiguous()}
        if self._tokens is not None:
            values, vectors = self._tokens.spectrum()
            tensors["tokens"] = leading_directions(
                values, vectors, *self._options.truncation(False, share)
            )
        tensors = {name: rounded(tensor, self._like) for name, tensor in tensors.items()}
        return self._options.restore(self._site, tensors)


def _unfoldings(samples: Tensor) -> list[Tensor]:
    """Return the matrix unfolding along each mode but that of the samples."""
    with tensorly.backend_context("pytorch", local_threadsafe=True):
        return [tensorly.unfold(samples, mode) for mode in range(1, samples.ndim)]


def _mode_sizes(site: Site) -> tuple[int, ...]:
    """Return the size of each mode, with the features last."""
    joint = site.positions <= _MOST_JOINT_POSITIONS
    return (site.positions, site.features) if joint else (*site.grid, site.features)


def _by_mode(state: Tensor, site: Site) -> Tensor:
    """Reshape a state to one axis for each mode."""
    check_positions(state, site)
    return state.reshape(state.shape[0], *_mode_sizes(site))
