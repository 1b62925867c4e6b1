"""Linear feedback on the features at each position: x + K(x − μ) + b, with K and b learned.

The dissertation's projection is the case K = −Q and b = 0. Here K starts at 0, and is a diagonal
plus a matrix of low rank, unless a full matrix would take no more weights.

While it trains, the result is normalised by each batch's statistics back to the clean states' mean
and variance, as the frozen model's own normalisation can no longer be. Afterwards the running
statistics are folded into K and b, so a sample's output never depends on its batch mates.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.torch.precision import without_autocast
from selfhealing.api.control import Affine, AffineProjection, Site
from selfhealing.plugins.embeddings.networks import floored_std

_MOST_FOLDED = 128
"""Up to this many features, one product with a full matrix is quicker than two thin ones."""
_FLOOR = 0.04
"""The share of the least standardising variance that is added to each batch's variance, which may
be zero."""
_MOST_RANK = 64
"""A higher rank would only slow a large model down."""


def weight_count(features: int, rank: int) -> int:
    """Return the number of weights that feedback of this rank takes at one site."""
    return features * (2 + min(features, 2 * rank + 1))


def rank_within(sites: Sequence[Site], weights: float) -> int:
    """Return the highest rank at which all the sites together take at most `weights`, or else 1."""
    affordable = (
        rank
        for rank in range(1, _MOST_RANK + 1)
        if sum(1 + weight_count(site.features, rank) for site in sites) <= weights
    )
    return max(affordable, default=1)


class AffineFeedback(AffineProjection):
    """Linear feedback at one site.

    Its weights act on standardised features, so that one learning rate suits every site.
    """

    mean: Tensor
    std: Tensor
    variance: Tensor
    basis: Tensor | None
    """If given, K starts as −Q: the projection on the clean states' subspace."""
    matrix: Tensor | None
    scale: Tensor
    offset: Tensor
    running_mean: Tensor
    running_variance: Tensor

    def __init__(
        self, site: Site, rank: int, mean: Tensor, variance: Tensor, basis: Tensor | None = None
    ) -> None:
        super().__init__()
        self.site, size = site, site.features
        self.low_rank = 2 * rank + 1 < size
        for name, tensor in {"mean": mean, "variance": variance, "basis": basis}.items():
            self.register_buffer(name, tensor)
        self.register_buffer("std", floored_std(variance), persistent=False)
        self.register_buffer("running_mean", mean.clone())
        self.register_buffer("running_variance", variance.clone())
        self._floor = _FLOOR * float(self.std.min()) ** 2
        self.stretch = nn.Parameter(mean.new_zeros(size))
        self.shift = nn.Parameter(mean.new_zeros(size))
        if self.low_rank:
            self.diagonal = nn.Parameter(mean.new_zeros(size))
            self.down = nn.Parameter(mean.new_zeros(rank, size))
            self.up = nn.Parameter(mean.new_zeros(size, rank))
        else:
            self.full = nn.Parameter(mean.new_zeros(size, size))
        self.register_load_state_dict_post_hook(_refold)  # type: ignore[no-untyped-call]
        self.eval()

    def randomised(self) -> "AffineFeedback":
        """Draw the factor `down` at random, and return self.

        One factor must start away from zero, or neither would get a gradient.
        """
        if self.low_rank:
            with torch.no_grad():
                self.down.copy_(torch.randn(self.down.shape) / self.site.features**0.5)
        return self

    @classmethod
    def restored(cls, site: Site, tensors: Mapping[str, Tensor]) -> "AffineFeedback":
        """Rebuild the feedback from its saved tensors."""
        rank = len(tensors["down"]) if "down" in tensors else site.features
        feedback = cls(site, rank, tensors["mean"], tensors["variance"], tensors.get("basis"))
        feedback.load_state_dict(tensors)
        return feedback

    def train(self, mode: bool = True) -> "AffineFeedback":
        if not mode:
            _refold(self)
        return super().train(mode)

    def folded(self, normalised: bool = True) -> tuple[Tensor | None, Tensor, Tensor]:
        """Return the map as (matrix, scale, offset), with the normalisation folded in if asked.

        The map is matrix·x + offset, and the matrix includes the scale. A wide site has no matrix,
        and applies its factors and the scale instead.
        """
        scale, offset = torch.ones_like(self.mean), torch.zeros_like(self.mean)
        if normalised:
            scale = self._target_std() * (self.running_variance + self._floor).rsqrt()
            offset = self._target_mean() - scale * self.running_mean
        if self.low_rank and self.basis is None and self.site.features > _MOST_FOLDED:
            return None, scale, offset
        with without_autocast(self.mean.device):
            change = self.diagonal.diag().addmm(self.up, self.down) if self.low_rank else self.full
            basis = self.basis
            start = torch.ones_like(self.mean).diag() if basis is None else basis @ basis.T
            matrix = start.addcmul(change, self.std[:, None] / self.std)
            offset = offset + scale * (self.mean - matrix @ self.mean)
            return scale[:, None] * matrix, scale, offset

    def affine(self) -> Affine | None:
        matrix, _, offset = self._current_map()
        return None if matrix is None else Affine(matrix, offset, self._batch_normaliser())

    def forward(self, state: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(state.device.type):
            state = state.to(self.mean.dtype)
        mapped = self._apply_map(state, *self._current_map())
        normalise = self._batch_normaliser()
        if normalise is None:
            return mapped
        if mapped.stride(2) != 1:
            return normalise(mapped.mT).mT
        return normalise(mapped.flatten(0, 1)).view(mapped.shape)

    def _current_map(self) -> tuple[Tensor | None, Tensor, Tensor]:
        """Return the map, folded afresh if its weights need a gradient."""
        if self.shift.requires_grad:
            return self.folded(normalised=not self.training)
        return self.matrix, self.scale, self.offset

    def _batch_normaliser(self) -> Callable[[Tensor], Tensor] | None:
        """Return the normalisation that follows the map in training, or else None."""
        return self._normalise_batch if self.training and self.shift.requires_grad else None

    def _normalise_batch(self, values: Tensor) -> Tensor:
        statistics = (
            self.running_mean,
            self.running_variance,
            self._target_std(),
            self._target_mean(),
        )
        return functional.batch_norm(values, *statistics, training=True, eps=self._floor)

    def _apply_map(
        self, state: Tensor, matrix: Tensor | None, scale: Tensor, offset: Tensor
    ) -> Tensor:
        if matrix is None:
            centred = state - self.mean
            code = functional.linear(centred, self.down / self.std)
            change = functional.linear(code, self.up * (scale * self.std)[:, None], offset)
            return change.addcmul(state, scale).addcmul(centred, scale * self.diagonal)
        if self.site.feature_axis == 1 and self.site.grid and state.stride(2) != 1:
            # The model's own layout has the positions last, and this needs no copy of it.
            matrices = matrix.expand(state.shape[0], -1, -1)
            return torch.bmm(matrices, state.mT).add_(offset[:, None]).mT
        return functional.linear(state, matrix, offset)

    def _target_mean(self) -> Tensor:
        return self.mean.addcmul(self.std, self.shift)

    def _target_std(self) -> Tensor:
        return (self.variance + self._floor).sqrt() * (1 + self.stretch)

    def extra_repr(self) -> str:
        rank = f"rank {len(self.down)}" if self.low_rank else "full rank"
        return f"{self.site.name}: {rank}, {sum(w.numel() for w in self.parameters()):,} weights"


def _refold(feedback: AffineFeedback, _keys: object = None) -> None:
    """Fold once for all passes, whenever the weights may have changed."""
    with torch.inference_mode(False), torch.no_grad():
        for name, tensor in zip(("matrix", "scale", "offset"), feedback.folded(), strict=True):
            feedback.register_buffer(name, tensor, persistent=False)
