"""A correction x + f(x) that starts as the identity, to be fitted against a threat."""

from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.torch.precision import rounded
from selfhealing.api.control import Fit, ModelSummary, Site
from selfhealing.api.options import Number
from selfhealing.plugins.embeddings.affine import AffineFeedback, rank_within
from selfhealing.plugins.embeddings.networks import Networks, ScaleFit
from selfhealing.plugins.embeddings.spectrum import Moments

_MOST_DENSE = 2048
"""A dense network on a larger state would have more than a million weights."""


class Residual(Networks):
    """Linear feedback after every layer of a deep model, or networks at a few sites."""

    form: Literal["auto", "affine", "network"] = "auto"
    """`affine` is a linear map of the features at each position. `network` is dense on small
    states, and convolutional on larger grids. `auto` is `affine` on a deep model whose sites
    `heal` chooses, unless `channels` or `hidden` is changed."""
    size: Number = Field(default=0.1, gt=0)
    """The most weights that the affine maps take in all, as a share of the model's."""
    rank: PositiveInt | None = None
    """The rank of the affine maps. The default is the highest that `size` allows."""
    subspace: Number | None = Field(default=None, gt=0, le=1)
    """Start the affine maps as projections on this share of the clean states' variance."""
    channels: PositiveInt = 32
    """Hidden channels of the convolutions."""
    hidden: PositiveInt = 256
    """Hidden units of the dense networks, which serve states of up to 2,048 values."""

    @property
    def at_every_layer(self) -> bool:
        return self.form == "affine"

    def for_model(self, summary: ModelSummary) -> "Residual":
        if not self._is_affine_on(summary):
            return self.model_copy(update={"form": "network"})
        rank = self.rank or rank_within(summary.sites, self.size * summary.weights)
        return self.model_copy(update={"form": "affine", "rank": rank})

    def _is_affine_on(self, summary: ModelSummary) -> bool:
        """Return whether `form` comes to `affine` on this model."""
        if self.form != "auto":
            return self.form == "affine"
        if self.rank is not None or self.subspace is not None:
            return True
        default = Residual()
        return summary.deep and (self.channels, self.hidden) == (default.channels, default.hidden)

    def start(self, site: Site) -> Fit:
        return _AffineFit(self, site) if self.form == "affine" else super().start(site)

    def restore(self, site: Site, tensors: Mapping[str, Tensor]) -> nn.Module:
        if self.form == "affine":
            return AffineFeedback.restored(site, tensors)
        return super().restore(site, tensors)

    def body(self, site: Site) -> nn.Module:
        if len(site.grid) != 2:
            return _Corrected([site.features], _dense(site.features, self.hidden))
        if site.size <= _MOST_DENSE and site.name != "input":
            shape = (site.features, *site.grid)
            flat = nn.Flatten(), *_dense(site.size, self.hidden), nn.Unflatten(1, shape)
            return _Corrected([site.features, 1, 1], nn.Sequential(*flat))
        return _Corrected([site.features, 1, 1], _Patches(site.features, self.channels))


class _AffineFit(ScaleFit):
    def __init__(self, options: Residual, site: Site) -> None:
        super().__init__(self._feedback)
        self._options, self._site = options, site
        self._moments = Moments(lambda rows: [rows.T], centred=True)

    def update(self, state: Tensor) -> None:
        super().update(state)
        if self._options.subspace:
            self._moments.update(state.flatten(0, 1))

    def _feedback(self, mean: Tensor, variance: Tensor, like: Tensor) -> nn.Module:
        mean, variance = rounded(mean, like), rounded(variance, like)
        share, rank = self._options.subspace, self._options.rank or self._site.features
        basis = rounded(self._moments.basis(0, None, share).contiguous(), mean) if share else None
        return AffineFeedback(self._site, rank, mean, variance, basis).randomised()


class _Corrected(nn.Module):
    """keep·x + change(x). Learning `keep` lets the controller mute a fragile feature at once."""

    def __init__(self, shape: list[int], change: nn.Module) -> None:
        super().__init__()
        self.keep, self.change = nn.Parameter(torch.ones(shape)), change
        layers = [layer for layer in change.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        for weight in layers[-1].parameters():  # so that it starts as the identity
            nn.init.zeros_(weight)

    def forward(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.change(values), values, self.keep)


def _dense(size: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(size, hidden), nn.ReLU(), nn.Linear(hidden, size))


class _Patches(nn.Module):
    """Convolutions at half the resolution, which costs a quarter as much."""

    def __init__(self, features: int, channels: int) -> None:
        super().__init__()
        self.down = nn.Conv2d(features, channels, 4, stride=2, padding=2)
        self.mix = nn.Conv2d(channels, channels, 3, padding=1)
        self.up = nn.Conv2d(channels, 4 * features, 1)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        hidden = self.down(images).relu()
        hidden = hidden + self.mix(hidden).relu()
        return functional.pixel_shuffle(self.up(hidden), 2)[..., 1 : height + 1, 1 : width + 1]
