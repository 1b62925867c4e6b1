"""A publisher's image pipeline, taken apart into its geometry and its arithmetic.

The pipeline is only ever called, never copied. Pictures of one colour show what it does to
values, since resizing and cropping leave those alone. Undoing that leaves the geometry.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from selfhealing.api.errors import InputError

Pipeline = Callable[[Image.Image], Tensor]
_WIDE, _TALL = (96, 64), (64, 80)
_TEST_COLOUR = (200, 90, 30)


def taken_apart(pipeline: Pipeline, channels: int, model: str) -> dict[str, Any]:
    """The fields of `Preparation` under which a network gets just what `pipeline` gives it."""
    if channels not in (1, 3):
        raise InputError(f"{model} takes {channels} channels: load it with a function of your own")
    mode = "RGB" if channels == 3 else "L"

    def output(colour: Any, size: tuple[int, int] = _WIDE) -> Tensor:
        return pipeline(Image.new(mode, size, tuple(colour))).double()

    def centre(picture: Tensor) -> Tensor:
        return picture[:, picture.shape[1] // 2, picture.shape[2] // 2]

    black, tested = output([0] * channels), output(_TEST_COLOUR[:channels], _TALL)
    pure = (255 * torch.eye(channels)).int().tolist()
    slopes = torch.stack([centre(output(colour)) - centre(black) for colour in pure], dim=1)
    slope, order = slopes.max(1)
    mean, std = -centre(black) / slope, 1 / slope
    expected = torch.tensor(_TEST_COLOUR).double()[order] / 255
    if not torch.allclose(centre(tested) * std + mean, expected, atol=1e-4):
        raise InputError(
            f"the processor of {model} does more to values than scale and shift each channel: "
            "load it with a function of your own, with that step inside the model"
        )
    return {
        "mean": tuple(mean.tolist()),
        "std": tuple(std.tolist()),
        "channels": tuple(order.tolist()),
        "geometry": _Geometry(pipeline, mode, mean.float(), std.float(), order.argsort()),
        "shape": tuple(black.shape) if black.shape == tested.shape else None,
    }


@dataclass(frozen=True, eq=False)
class _Geometry:
    pipeline: Pipeline
    mode: str
    mean: Tensor
    std: Tensor
    order: Tensor

    def __call__(self, picture: Image.Image) -> Tensor:
        values = self.pipeline(picture.convert(self.mode)).float()
        pixels = values * self.std[:, None, None] + self.mean[:, None, None]
        return (255 * pixels[self.order]).round().clamp(0, 255).to(torch.uint8)
