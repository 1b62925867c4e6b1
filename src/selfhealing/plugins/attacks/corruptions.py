"""Common corruptions (after Hendrycks and Dietterich, 2019)."""

import torch
from pydantic import Field
from scipy import ndimage
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.layout import OnImages
from selfhealing.api.options import Number, Plugin
from selfhealing.api.threat import Bounds


class GaussianNoise(Plugin):
    """Adds independent normal noise to every value."""

    std: Number = Field(default=0.1, ge=0)
    """Its standard deviation, in the data's own units."""

    def apply(self, inputs: Tensor, bounds: Bounds) -> Tensor:
        return inputs + self.std * torch.randn_like(inputs)


class Blur(OnImages, Plugin):
    """Blurs an image's height and width with a Gaussian kernel, mirroring the edges."""

    sigma: Number = Field(default=1.0, ge=0, le=100)
    """The kernel's standard deviation, in pixels."""

    def apply(self, inputs: Tensor, bounds: Bounds) -> Tensor:
        if inputs.ndim < 3:
            raise InputError(f"blur takes images, not inputs of shape {tuple(inputs.shape[1:])}")
        axes = (-2, -1) if self.axis(inputs) == 1 else (1, 2)
        blurred = ndimage.gaussian_filter(inputs.cpu().numpy(), self.sigma, axes=axes)
        return torch.from_numpy(blurred).to(inputs.device)
