import pytest
import torch
from torch import nn

from selfhealing._internal.torch.state import seeded
from selfhealing.plugins.trainers.erm import ERM


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)

    def forward(self, x):
        out = self.norm(self.conv(x))
        out += x
        return out.relu_()


class Deep(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.stem = nn.Conv2d(1, width, 4, 2, 1)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(7)))
        self.head = nn.Linear(16 * width, 10)

    def forward(self, x):
        return self.head(torch.flatten(self.blocks(self.stem(x).relu()), 1))


@pytest.fixture(scope="session")
def deep(digits):
    """A trained residual network of nine layers, which tests share."""
    with seeded(0):
        ERM(epochs=6, batch_size=64).train(model := Deep(), digits)
    return model
