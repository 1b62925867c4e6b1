"""A correction x + f(x) that starts as the identity, to be fitted against a threat."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from selfhealing.api.control import Site
from selfhealing.plugins.embeddings.networks import Networks

_MOST_DENSE = 2048


class Residual(Networks):
    """A dense network on small states, and a convolutional one on larger grids."""

    channels: PositiveInt = 32
    """Hidden channels of the convolutions."""
    hidden: PositiveInt = 256
    """Hidden units of the dense networks, which serve states of up to 2,048 values."""

    def body(self, site: Site) -> nn.Module:
        if len(site.grid) != 2:
            return _Corrected([site.features], _dense(site.features, self.hidden))
        if site.size <= _MOST_DENSE and site.name != "input":
            shape = (site.features, *site.grid)
            flat = nn.Flatten(), *_dense(site.size, self.hidden), nn.Unflatten(1, shape)
            return _Corrected([site.features, 1, 1], nn.Sequential(*flat))
        return _Corrected([site.features, 1, 1], _Patches(site.features, self.channels))


class _Corrected(nn.Module):
    """keep·x + change(x). Learning `keep` lets the controller mute a fragile feature at once."""

    def __init__(self, shape: list[int], change: nn.Module) -> None:
        super().__init__()
        self.keep, self.change = nn.Parameter(torch.ones(shape)), change
        last = [each for each in change.modules() if isinstance(each, nn.Linear | nn.Conv2d)][-1]
        for weight in last.parameters():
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
        hidden = self.down(images).relu_()
        hidden = hidden + self.mix(hidden).relu_()
        return functional.pixel_shuffle(self.up(hidden), 2)[..., 1 : height + 1, 1 : width + 1]
