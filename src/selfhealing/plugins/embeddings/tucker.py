"""Tucker decomposition by higher-order SVD (the dissertation's Algorithm 2), streamed.

The left singular vectors of a mode's unfolding are the eigenvectors of its Gram matrix, and Gram
matrices add up over batches.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import tensorly
from pydantic import Field
from torch import Tensor, nn

from selfhealing.api.control import Site
from selfhealing.plugins.embeddings.spectrum import (
    Linear,
    Moments,
    check_dimensions,
    check_positions,
)

_MOST_JOINT_POSITIONS = 1024
_Rank = Annotated[int, Field(ge=0)]


class Tucker(Linear):
    """A subspace per mode. Past 1,024 positions, each axis of the grid is a mode of its own."""

    rank: _Rank | tuple[_Rank, _Rank] | None = None
    """Directions to keep in every mode, or a pair (positions, features)."""
    measure: Literal["variance", "singular-values"] = "variance"
    """What `variance` is a share of. The dissertation keeps 99% of the summed singular values."""

    def start(self, site: Site) -> "_Fit":
        check_dimensions(max(_modes(site)), site.name, "leave it out")
        return _Fit(self, site)

    def restore(self, site: Site, tensors: Mapping[str, Tensor]) -> nn.Module:
        bases = [tensors[f"basis{mode}"] for mode in range(len(_modes(site)))]
        return ModeSubspaces(site, tensors["mean"], bases)


class ModeSubspaces(nn.Module):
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

    def forward(self, state: Tensor) -> Tensor:
        values = _by_mode(state, self.site) - self.mean
        cut = [(axis, v) for axis, v in enumerate(self.bases, 1) if v.shape[1] < len(v)]
        for axis, factor in [*cut, *((axis, basis.T) for axis, basis in cut)]:
            values = (values.movedim(axis, -1) @ factor).movedim(-1, axis)
        return (values + self.mean).reshape(state.shape)

    def extra_repr(self) -> str:
        ranks = tuple(basis.shape[1] for basis in self.bases)
        return f"{self.site.name}: ranks {ranks} of {tuple(self.mean.shape)}"


class _Fit:
    def __init__(self, options: Tucker, site: Site) -> None:
        self._options, self._site = options, site
        self._moments = Moments(_unfoldings, options.centred)

    def update(self, state: Tensor) -> None:
        self._dtype = state.dtype
        self._moments.update(_by_mode(state, self._site))

    def projection(self, share: float) -> nn.Module:
        options, modes = self._options, len(_modes(self._site))
        pair = options.rank if isinstance(options.rank, tuple) else (options.rank, options.rank)
        power = 1.0 if options.measure == "variance" else 0.5
        bases = [
            self._moments.basis(mode, pair[mode == modes - 1], options.variance or share, power)
            for mode in range(modes)
        ]
        return ModeSubspaces(self._site, self._moments.mean, bases).to(self._dtype)


def _unfoldings(samples: Tensor) -> list[Tensor]:
    with tensorly.backend_context("pytorch", local_threadsafe=True):
        return [tensorly.unfold(samples, mode) for mode in range(1, samples.ndim)]


def _modes(site: Site) -> tuple[int, ...]:
    joint = site.positions <= _MOST_JOINT_POSITIONS
    return (site.positions, site.features) if joint else (*site.grid, site.features)


def _by_mode(state: Tensor, site: Site) -> Tensor:
    check_positions(state, site)
    return state.reshape(len(state), *_modes(site))
