"""Models that train in seconds to minutes on a CPU."""

from itertools import pairwise
from math import ceil, prod

from pydantic import PositiveInt
from torch import nn

from selfhealing.plugins.models.architecture import Architecture, image_entry


class MLP(Architecture):
    """Fully connected ReLU layers, named layer1, layer2 and so on."""

    hidden: tuple[PositiveInt, ...] = (128, 128)
    """The width of each hidden layer. With none, the model is linear."""

    def stages(self, shape: tuple[int, ...], classes: int) -> dict[str, nn.Module]:
        widths = [prod(shape), *self.hidden]
        layers = {
            f"layer{number}": nn.Sequential(nn.Linear(before, after), nn.ReLU())
            for number, (before, after) in enumerate(pairwise(widths), 1)
        }
        return {"flatten": nn.Flatten(), **layers, "head": nn.Linear(widths[-1], classes)}


class CNN(Architecture):
    """Two 3×3 convolutions with pooling (layer1, layer2) and a hidden layer (layer3)."""

    width: PositiveInt = 16
    """Channels of the first convolution. The second has twice as many."""
    hidden: PositiveInt = 128
    """The width of the hidden layer."""

    def stages(self, shape: tuple[int, ...], classes: int) -> dict[str, nn.Module]:
        entry, channels = image_entry(shape)
        flat = 2 * self.width * prod(ceil(side / 4) for side in shape[-2:])
        return {
            **entry,
            "layer1": _convolution(channels, self.width),
            "layer2": _convolution(self.width, 2 * self.width),
            "layer3": nn.Sequential(nn.Flatten(), nn.Linear(flat, self.hidden), nn.ReLU()),
            "head": nn.Linear(self.hidden, classes),
        }


def _convolution(before: int, after: int) -> nn.Module:
    # Pooling and ReLU commute, and this order rectifies a quarter of the values.
    pool = nn.MaxPool2d(2, ceil_mode=True)
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), pool, nn.ReLU())
