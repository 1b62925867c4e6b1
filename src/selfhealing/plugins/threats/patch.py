"""A square patch, of any content and at any place (Brown et al., 2017)."""

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional

from selfhealing.api.errors import InputError
from selfhealing.api.layout import OnImages
from selfhealing.api.norms import Sparse
from selfhealing.api.options import Plugin
from selfhealing.api.threat import Bounds, Region, edges, needs_bounds


class Extent(Sparse):
    """The side of the smallest square that holds every changed pixel."""

    def size(self, vectors: Tensor) -> Tensor:
        changed = self._planes(vectors.abs())[:, 0] > 0
        spans = []
        for hit in (changed.any(1), changed.any(2)):
            after_first, before_last = hit.cumsum(1) > 0, hit.flip(1).cumsum(1).flip(1) > 0
            spans.append((after_first & before_last).sum(1))
        return torch.maximum(*spans).to(vectors.dtype)

    def support(self, gains: Tensor, radius: Tensor) -> Tensor:
        planes = self._planes(gains)
        height, width = (int(radius.max().clamp(1, length)) for length in planes.shape[2:])
        totals = functional.avg_pool2d(functional.avg_pool2d(planes, (height, 1), 1), (1, width), 1)
        best, corners_per_row = totals.flatten(1).argmax(1, keepdim=True), totals.shape[3]
        rows = torch.arange(planes.shape[2], device=gains.device) - best // corners_per_row
        columns = torch.arange(planes.shape[3], device=gains.device) - best % corners_per_row
        rows, columns = (rows >= 0) & (rows < height), (columns >= 0) & (columns < width)
        inside = (rows[:, :, None] & columns[:, None, :]).to(gains)
        return inside.unsqueeze(self.axis) if gains.ndim == 4 else inside.view_as(gains)

    def mutate(self, region: Region, points: Tensor, patch: Tensor, area: float) -> Tensor:
        """Redraw some of the patch's content or, at times, move all of it to a new place."""
        change, low, fresh = points - region.centre, region.box[0], self.fresh(region)
        if torch.rand(()) < 0.25:
            return self._on_best_support(region, fresh, torch.rand_like(low))
        redrawn = torch.rand_like(low) < area**0.5 / 2 + 1 / region.radius.max() ** 2
        return self._on_best_support(region, fresh.where(redrawn, change), change.abs())

    def _planes(self, values: Tensor) -> Tensor:
        """Sum `values` over channels, to (samples, 1, height, width). A vector is one row."""
        if values.ndim == 4:
            return values.sum(self.axis)[:, None]
        return values.reshape(len(values), 1, -1, values.shape[-1])


class Patch(OnImages, Plugin):
    """The attacker replaces one square of an image, or one stretch of a vector."""

    size: PositiveInt
    """The square's side, in pixels."""

    def around(self, inputs: Tensor, bounds: Bounds) -> Region:
        needs_bounds(bounds, "a patch")
        if inputs.ndim > 4:
            raise InputError(f"a patch needs images, not inputs of shape {tuple(inputs.shape[1:])}")
        axis = self.axis(inputs)
        sides = inputs.movedim(axis, 1).shape[1:][-2:]
        if self.size > min(sides):
            shown = "×".join(map(str, sides))
            raise InputError(f"a patch of size {self.size} is larger than the {shown} image")
        radius = inputs.new_full((len(inputs),), self.size)
        return Region(inputs, Extent("patch size").along(axis), radius, edges(bounds, inputs))
