"""The ResNet-20 of He et al. (2016, Section 4.2), with Idelbayev's weights for CIFAR-10."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.models.prepared import Normalise
from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin
from selfhealing.datasets.download import fetch
from selfhealing.plugins.models.weights import load_weights

_FILE = "resnet20-12fca82f.th"
_HOME = "https://github.com/akamaster/pytorch_resnet_cifar10/raw/master/pretrained_models/"
_CHECKSUM = "sha256:12fca82f0bebc4135bf1f32f6e3710e61d5108578464b84fd6d7f5c1b04036c8"
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ResNet20(Plugin):
    """The published model, which scores 91.73% on CIFAR-10. A trainer fine-tunes it."""

    new_head: bool = False
    """Replace the last layer by an untrained one for the data's classes."""

    @property
    def trained(self) -> bool:
        return not self.new_head

    def build(self, data: Splits) -> nn.Module:
        if len(data.shape) != 3 or data.shape[0] != 3:
            raise InputError(f"resnet20 takes colour images, not inputs of shape {data.shape}")
        if len(data.classes) != 10 and not self.new_head:
            raise InputError(f"resnet20 has 10 classes, not {len(data.classes)}: set new_head")
        model = published_resnet20()
        if self.new_head:
            model.linear = nn.Linear(64, len(data.classes))
        return model


def published_resnet20() -> nn.Module:
    """The model in eval mode, for pixels in 0..1. Its weights download to the data folder."""
    stages: OrderedDict[str, nn.Module] = OrderedDict(
        normalise=Normalise(*(torch.tensor(each).view(3, 1, 1) for each in (_MEAN, _STD))),
        conv1=nn.Conv2d(3, 16, 3, 1, 1, bias=False),
        bn1=nn.BatchNorm2d(16),
        relu=nn.ReLU(),
    )
    for number, (before, after) in enumerate([(16, 16), (16, 32), (32, 64)], 1):
        blocks = _Block(before, after), _Block(after, after), _Block(after, after)
        stages[f"layer{number}"] = nn.Sequential(*blocks)
    stages["pool"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    stages["linear"] = nn.Linear(64, 10)
    model = nn.Sequential(stages)
    load_weights(model, fetch(_FILE, _HOME + _FILE, _CHECKSUM), optional="normalise.")
    return model.eval()


class _Block(nn.Module):
    """Where it widens, its shortcut takes every other pixel and adds channels of zeros."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.added = (after - before) // 2
        self.conv1 = nn.Conv2d(before, after, 3, after // before, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)

    def forward(self, inputs: Tensor) -> Tensor:
        change = self.bn2(self.conv2(functional.relu(self.bn1(self.conv1(inputs)))))
        if self.added:
            inputs = functional.pad(inputs[:, :, ::2, ::2], [0, 0, 0, 0, self.added, self.added])
        return functional.relu(change + inputs)
