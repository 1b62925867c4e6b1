"""The control at one site: u = shift + scale ∘ x + up · down · x, at each position.

Its numbers are stored in bfloat16. They describe the change and not the state, so their rounding
is under 1% of the error that they remove. It is never folded into the model's layers, since that
would replace rounded or pruned weights by dense ones.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.torch.precision import at_least_single
from selfhealing.api.control import AffineProjection, Fit, Site
from selfhealing.api.options import Plugin

STORED = torch.bfloat16
NO_CONTROL, SCALES = -1, 0
"""The ranks that stand for no control, and for a scale and a shift alone."""


def bytes_of(features: int, rank: int) -> int:
    """Return the size of a control. One of full rank has a single matrix and no scale."""
    if rank == NO_CONTROL:
        return 0
    return STORED.itemsize * features * (1 + features if rank == features else 2 + 2 * rank)


class SiteControl(AffineProjection):
    """Each part may be absent. `down` alone is a full matrix."""

    shift: Tensor | None
    scale: Tensor | None
    down: Tensor | None
    up: Tensor | None

    def __init__(self, site: Site, parts: Mapping[str, Tensor] = {}) -> None:
        super().__init__()
        self.site = site
        for name in ("shift", "scale", "down", "up"):
            part = parts[name].to(STORED).contiguous() if name in parts else None
            self.register_buffer(name, part)

    def affine(self) -> None:
        return None

    def forward(self, state: Tensor) -> Tensor:
        if self.shift is None:
            return state
        x = state.to(at_least_single(state.dtype))
        scale = 1 if self.scale is None else 1 + self.scale.to(x.dtype)
        steered = (x * scale).add_(self.shift.to(x.dtype))
        if self.down is None:
            return steered
        factors = [part.to(x.dtype) for part in (self.down, self.up) if part is not None]
        positions_last = self.site.feature_axis == 1 and self.site.grid and x.stride(2) != 1
        for factor in factors:  # in the model's own layout, which then needs no copy
            if positions_last:
                x = torch.bmm(factor.expand(x.shape[0], -1, -1), x.mT).mT
            else:
                x = functional.linear(x, factor)
        return steered.add_(x)

    def extra_repr(self) -> str:
        if self.shift is None:
            return f"{self.site.name}: no control"
        form = "scales"
        if self.down is not None:
            form = "full rank" if self.up is None else f"rank {len(self.down)}"
        return f"{self.site.name}: {form}, {sum(part.nbytes for part in self.buffers()):,} bytes"


class Tracking(Plugin):
    """A linear estimate of the reference's state. It changes nothing until a reference fits it."""

    @property
    def sized(self) -> bool:
        return True

    def start(self, site: Site) -> Fit:
        return _Unfitted(site)

    def restore(self, site: Site, tensors: Mapping[str, Tensor]) -> nn.Module:
        return SiteControl(site, tensors)


class _Unfitted:
    def __init__(self, site: Site) -> None:
        self.site = site

    def update(self, state: Tensor) -> None:
        """The model's own states don't show where they should have been."""

    def projection(self, share: float) -> nn.Module:
        return SiteControl(self.site)
