"""JPEG compression of the input (Dziugaite et al., 2016)."""

from io import BytesIO

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor, nn

from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin


class JPEG(Plugin):
    """Pillow encodes and decodes each picture. Backwards that counts as the identity (BPDA)."""

    quality: int = Field(default=75, ge=1, le=100)
    """Pillow's scale. A lower quality removes more of a perturbation, and of the picture."""

    def defend(self, model: nn.Module, data: Splits) -> nn.Module:
        shape = data.shape
        if not (len(shape) == 2 or (len(shape) == 3 and shape[0] in (1, 3))):
            raise InputError(f"JPEG takes pictures with 1 or 3 channels first, not shape {shape}")
        if data.bounds is None or any(map(np.ndim, data.bounds)):
            raise InputError("JPEG needs the pixels' range: give bounds as two numbers")
        return nn.Sequential(_Compressed(self.quality, *data.bounds), model)


class _Compressed(nn.Module):
    def __init__(self, quality: int, low: float, high: float) -> None:
        super().__init__()
        self.quality, self.low, self.step = quality, low, (high - low) / 255

    def forward(self, x: Tensor) -> Tensor:
        values = x.detach()
        levels = ((values.float() - self.low) / self.step).round().clamp(0, 255).byte().cpu()
        pictures = levels.reshape(len(x), -1, *x.shape[-2:]).movedim(1, -1).squeeze(-1).numpy()
        decoded = torch.from_numpy(np.stack([self._round_trip(each) for each in pictures]))
        decoded = decoded.reshape(len(x), *x.shape[-2:], -1).movedim(-1, 1).reshape(x.shape)
        return decoded.to(x) * self.step + self.low + (x - values)

    def _round_trip(self, pixels: np.ndarray) -> np.ndarray:
        Image.fromarray(pixels).save(file := BytesIO(), "JPEG", quality=self.quality)
        return np.asarray(Image.open(file))
