"""Families of image transformations, each with amounts drawn uniformly from a range."""

from typing import Any, Literal

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional

from selfhealing.api.errors import InputError
from selfhealing.api.layout import OnImages
from selfhealing.api.options import Number, Plugin
from selfhealing.api.threat import Bounds

RANGES = {
    "rotation": 180.0,
    "translation": 0.25,
    "scale": 0.5,
    "shear": 0.5,
    "flip": 1.0,
    "brightness": 0.3,
    "contrast": 0.7,
}


class Transformed(OnImages, Plugin):
    """One family. Called as a corruption, it draws an amount for each image."""

    by: Literal["rotation", "translation", "scale", "shear", "flip", "brightness", "contrast"] = (
        "rotation"
    )
    """The family."""
    most: Number | None = Field(default=None, ge=0)
    """Degrees, a share of the side or of the values' range, or a log factor (scale, contrast)."""

    @model_validator(mode="wrap")
    @classmethod
    def _by_name(cls, given: Any, handler: Any) -> Any:
        return handler({"by": given} if isinstance(given, str) else given)

    def apply(self, inputs: Tensor, bounds: Bounds) -> Tensor:
        if inputs.ndim not in (3, 4):
            raise InputError(f"{self.by} needs images, not inputs of shape {(*inputs.shape[1:],)}")
        most = RANGES[self.by] if self.most is None else self.most
        amounts = most * (2 * torch.rand(len(inputs), 2).to(inputs) - 1)
        axis = self.axis(inputs)
        images = inputs.movedim(axis, 1)
        if bounds and axis != 1:
            low, high = (e.movedim(-1, 0) if isinstance(e, Tensor) else e for e in bounds)
            bounds = low, high
        changed = self.at(images.reshape(len(inputs), -1, *images.shape[-2:]), amounts, bounds)
        changed = changed.clamp(*bounds) if bounds else changed
        return changed.reshape(images.shape).movedim(1, axis)

    def at(self, images: Tensor, amounts: Tensor, bounds: Bounds) -> Tensor:
        """`images` changed by (samples, 2) `amounts`. Only a translation uses the second."""
        low, high = bounds or (0.0, 1.0)
        amount = amounts[:, 0, None, None, None]
        if self.by == "flip":
            return torch.where(amount > 0, images.flip(-1), images)
        if self.by == "brightness":
            return images + amount * (high - low)
        if self.by == "contrast":
            mean = images.mean((1, 2, 3), keepdim=True)
            return mean + (images - mean) * amount.exp()
        maps = self._maps(amounts, images.shape[-2] / images.shape[-1])
        grid = functional.affine_grid(maps, list(images.shape), align_corners=False)
        return low + functional.grid_sample(images - low, grid, align_corners=False)

    def _maps(self, amounts: Tensor, aspect: float) -> Tensor:
        """From each output pixel to where it is read, in coordinates from −1 to 1."""
        maps, amount = torch.eye(2, 3).to(amounts).repeat(len(amounts), 1, 1), amounts[:, 0]
        if self.by == "rotation":
            angle = amount.deg2rad()
            maps[:, 0, 0] = maps[:, 1, 1] = angle.cos()
            maps[:, 0, 1], maps[:, 1, 0] = -angle.sin() * aspect, angle.sin() / aspect
        elif self.by == "translation":
            maps[:, :, 2] = -2 * amounts
        elif self.by == "scale":
            maps *= (-amount).exp()[:, None, None]
        else:
            maps[:, 0, 1] = amount * aspect
        return maps
