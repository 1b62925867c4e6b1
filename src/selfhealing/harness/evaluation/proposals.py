"""Checking proposed tensors against the threat."""

import torch
from torch import Tensor

from selfhealing.api.errors import AttackError
from selfhealing.api.region import Edges, Region, clipped, per_sample

_BOUNDS_SLACK, _BUDGET_SLACK = 1e-5, 1e-4
"""An overshoot by these shares of the range and the budget counts as rounding, and is undone."""


def validate_form(source: str, centre: Tensor, bounds: Edges | None, proposals: object) -> Tensor:
    """Return `proposals` as finite points within `bounds`, without their rounding errors."""
    if not isinstance(proposals, Tensor) or proposals.shape != centre.shape:
        form = tuple(proposals.shape) if isinstance(proposals, Tensor) else type(proposals).__name__
        raise AttackError(f"the attack {source} returned {form}, not {tuple(centre.shape)}")
    proposals = proposals.detach().to(centre)
    if not proposals.isfinite().all():
        raise AttackError(f"the attack {source} returned NaN or infinity")
    points = clipped(proposals, bounds)
    if bounds and ((points - proposals).abs() > _BOUNDS_SLACK * (bounds[1] - bounds[0])).any():
        raise AttackError(f"the attack {source} left the bounds: clip its result")
    return points


def validate_proposals(source: str, region: Region, proposals: object) -> Tensor:
    """Return `proposals` without their rounding errors. A real breach of the threat is an error."""
    centre = region.centre
    points = validate_form(source, centre, region.bounds, proposals)
    if ((points != centre) & (region.box[0] == region.box[1])).any():
        raise AttackError(f"the attack {source} changed a value that has no budget")
    # In float64, which not every device has.
    start, end, radius = (values.cpu().double() for values in (centre, points, region.radius))
    distance = region.size(end - start)
    rounding = torch.finfo(centre.dtype).eps * region.size(start.abs().maximum(end.abs()))
    if (over := distance > radius * (1 + _BUDGET_SLACK) + 4 * rounding).any():
        raise AttackError(
            f"the attack {source} moved an input by {distance[over].max():.4g} in {region.norm}, "
            f"past the budget {radius[over].max():.4g}: use region.project"
        )
    # The last bit of x + δ is let be: a model that rounds may flip on the very edge of the ball.
    outside = per_sample(distance > radius + rounding, centre)
    scale = per_sample(radius / distance.clamp(min=1e-300), centre)
    return torch.where(outside, start + (end - start) * scale, end).to(centre.dtype).to(centre)
