"""The embeddings behind Table 3.1, with the sizes and the loss of the author's own experiments.

The loss is CE + MSE at the input + 10·MSE at each other site, in the states' own units. On pixels
in 0..1, that weighs cross-entropy about 160 times as much as `fcn` does.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.torch.fast import can_lower_precision, in_bfloat16
from selfhealing.api.control import Site
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, UserPath
from selfhealing.plugins.embeddings.autoencoders import FCN
from selfhealing.plugins.embeddings.networks import StateNetwork
from selfhealing.plugins.models.weights import read_weights

_VGG16 = ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3))
"""Each stage's channels, as a multiple of the first one's, and its number of convolutions."""
_HIDDEN_WEIGHT = 10
"""The author's weight on the squared error at a site other than the input."""
_WARM_UP_RATE = 0.005
"""The peak rate of the passes that learn reconstruction alone."""


class VGGFCN(FCN):
    """At the input, an FCN on VGG-16's stages. On a vector, two layers each way."""

    width: PositiveInt = 16
    """Channels of the first stage. The author has 64 and five stages: 18.6 million weights."""
    stages: int = Field(default=3, ge=1, le=5)
    """How many of VGG-16's five stages there are."""
    start_from: UserPath | None = None
    """A file of VGG-16's weights for the stages to start from, as the author's do. He has those of
    `timm/vgg16.tv_in1k`. They need a `width` of 64, and a `learning_rate` of about 0.0002."""
    warm_up: NonNegativeInt = 1
    """Passes that learn reconstruction alone, with the weights of `start_from` held fixed."""
    learning_rate: Number = Field(default=0.001, gt=0)
    """The peak rate of AdamW after the warm-up."""
    batch_size: int = Field(default=32, ge=2)
    """Samples per step."""
    model_weight: Number = Field(default=1.0, ge=0)
    """The weight w of the model's own loss."""
    bottleneck: Number = Field(default=0.5, gt=0, le=4)
    """The code's size, as a share of the state's."""

    def body(self, site: Site) -> nn.Module:
        if site.grid:
            return super().body(site)
        halfway = (1 + self.bottleneck) / 2
        shares = (1, halfway, self.bottleneck, halfway, 1)
        sizes = [max(1, round(share * site.features)) for share in shares]
        layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.ELU())]
        return nn.Sequential(*layers[:-1])

    def image_network(self, channels: int) -> nn.Module:
        return _Network(channels, self.width, self.stages, normalised=self.start_from is None)

    def phases(self, projections: Sequence[nn.Module]) -> Iterator[dict[str, Any]]:
        pretrained = nn.Module()
        if self.start_from is not None and self.input_from is None:
            network = getattr(projections[0], "body", None)
            if not isinstance(network, _Network):
                raise InputError("start_from needs 'input' among the sites")
            pretrained = network.down
            _load_vgg16(pretrained, self.start_from)
        if self.warm_up:
            pretrained.requires_grad_(False)
            yield {"epochs": self.warm_up, "learning_rate": _WARM_UP_RATE, "model_weight": 0}
            pretrained.requires_grad_(True)
        yield {}

    def error(self, network: StateNetwork, difference: Tensor) -> Tensor:
        weight = 1 if network.site.name == "input" else _HIDDEN_WEIGHT
        return difference.square().mean() * weight


class _Network(nn.Module):
    """Each step up adds the pooled state of its size, so no path keeps the full resolution."""

    def __init__(self, channels: int, width: int, stages: int, normalised: bool) -> None:
        super().__init__()
        self.down, sizes = nn.ModuleList(), [channels]
        for multiple, count in _VGG16[:stages]:
            widths = [sizes[-1], *[multiple * width] * count]
            layers = (_convolution(*pair, normalised) for pair in pairwise(widths))
            self.down.append(nn.Sequential(*layers))
            sizes.append(widths[-1])
        up_sizes = [*reversed(sizes[1:]), max(channels, width // 2)]
        self.up = nn.ModuleList(nn.ConvTranspose2d(*pair, 3, 2, 1) for pair in pairwise(up_sizes))
        self.norms = nn.ModuleList(map(nn.BatchNorm2d, up_sizes[1:]))
        self.last = nn.Conv2d(up_sizes[-1], channels, 1)

    def forward(self, images: Tensor) -> Tensor:
        states = [images]
        lowered = self.training and can_lower_precision(images.device, images.dtype)
        with in_bfloat16(images.device) if lowered else nullcontext():
            for stage in self.down:
                states.append(functional.max_pool2d(stage(states[-1]), 2, ceil_mode=True))
        states = [each.to(images.dtype) for each in states]
        state = states.pop()
        for up, norm in zip(self.up, self.norms, strict=True):
            skipped = states.pop()
            state = norm(functional.relu(up(state, skipped.shape[2:])))
            if states:  # the input itself is not added
                state = state + skipped
        restored: Tensor = self.last(state)
        return restored


def _convolution(in_channels: int, out_channels: int, normalised: bool) -> nn.Module:
    """Build a convolution and a ReLU. From random weights, VGG needs normalisation between them."""
    convolution = nn.Conv2d(in_channels, out_channels, 3, 1, 1, bias=not normalised)
    between = [nn.BatchNorm2d(out_channels)] if normalised else []
    return nn.Sequential(convolution, *between, nn.ReLU(inplace=True))


def _load_vgg16(stages: nn.Module, path: Path) -> None:
    """Fill the convolutions of `stages` from a file with torchvision's names for VGG-16's."""
    saved, position = read_weights(path), 0
    for stage in stages.children():
        for layer in stage.children():
            for name, weight in next(layer.children()).named_parameters():
                key = f"features.{position}.{name}"
                if key not in saved or saved[key].shape != weight.shape:
                    raise InputError(
                        f"{path} has no {key} of shape {tuple(weight.shape)}: start_from takes "
                        "a VGG-16 without batch normalisation, colour images and a width of 64"
                    )
                weight.detach().copy_(saved[key])
            position += 2  # the convolution and its ReLU
        position += 1  # the pooling
