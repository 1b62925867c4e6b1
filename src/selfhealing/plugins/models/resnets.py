"""Pre-activation residual networks for small images.

He et al. (2016), and the wide ones of Zagoruyko and Komodakis (2016).
"""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, PositiveInt, field_validator
from torch import Tensor, nn

from selfhealing.plugins.models.architecture import Architecture, image_entry


class PreActResNet(Architecture):
    """A stem, then four stages named layer1 to layer4."""

    depth: Literal[18, 34, 50] = 18
    """The number of layers."""
    width: PositiveInt = 64
    """Channels of the first stage. Each later one doubles them."""

    def stages(self, shape: tuple[int, ...], classes: int) -> dict[str, nn.Module]:
        blocks = (2, 2, 2, 2) if self.depth == 18 else (3, 4, 6, 3)
        plan = [(self.width * 2**stage, count) for stage, count in enumerate(blocks)]
        return _network(shape, classes, self.width, plan, bottleneck=self.depth == 50)


class WideResNet(Architecture):
    """A stem, then three stages named layer1 to layer3."""

    depth: int = Field(default=28, ge=10)
    """The number of layers, 6n + 4."""
    width: PositiveInt = 10
    """The widening factor."""

    @field_validator("depth")
    @classmethod
    def _whole_blocks(cls, depth: int) -> int:
        if depth % 6 != 4:
            raise ValueError(f"must be 6n + 4, such as 16, 28 or 34, not {depth}")
        return depth

    def stages(self, shape: tuple[int, ...], classes: int) -> dict[str, nn.Module]:
        plan = [(base * self.width, (self.depth - 4) // 6) for base in (16, 32, 64)]
        return _network(shape, classes, 16, plan, bottleneck=False)


class _Block(nn.Module):
    def __init__(self, before: int, inner: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.after = 4 * inner if bottleneck else inner
        self.activate = _activation(before)
        if bottleneck:
            layers = [_conv(before, inner, 1), _activation(inner), _conv(inner, inner, 3, stride)]
        else:
            layers = [_conv(before, inner, 3, stride)]
        last = _conv(inner, self.after, 1 if bottleneck else 3)
        self.branch = nn.Sequential(*layers, _activation(inner), last)
        same = stride == 1 and before == self.after
        self.shortcut = None if same else _conv(before, self.after, 1, stride)

    def forward(self, inputs: Tensor) -> Tensor:
        active = self.activate(inputs)
        change: Tensor = self.branch(active)
        return change.add_(inputs if self.shortcut is None else self.shortcut(active))


def _conv(before: int, after: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)


def _activation(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def _network(
    shape: tuple[int, ...],
    classes: int,
    stem: int,
    plan: Sequence[tuple[int, int]],
    bottleneck: bool,
) -> dict[str, nn.Module]:
    """`plan` gives each stage's channels and number of blocks."""
    stages, channels = image_entry(shape)
    stages["stem"], channels = _conv(channels, stem, 3), stem
    for number, (inner, count) in enumerate(plan, 1):
        stages[f"layer{number}"] = stage = nn.Sequential()
        for index in range(count):
            block = _Block(channels, inner, 2 if number > 1 and not index else 1, bottleneck)
            stage.append(block)
            channels = block.after
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    stages["head"] = nn.Sequential(_activation(channels), *pool, nn.Linear(channels, classes))
    return stages
