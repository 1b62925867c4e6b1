"""Families of damage to the rows of a table, as (samples, columns) from 0 to 1."""

import torch
from torch import Tensor

from selfhealing._internal.torch.precision import lower_median
from selfhealing.plugins.feedback.disturbances.grids import uniform


def _random_cells(x: Tensor, share: Tensor) -> Tensor:
    """Return a mask that holds each cell with probability `share`."""
    return torch.rand_like(x) < share


def noise(x: Tensor, strength: Tensor) -> Tensor:
    """Add noise in proportion to each column's spread or, in half of the rows, their mean one."""
    alike = (uniform(x) < 0.5).to(x)
    spread = x.std(0).lerp(x.std(0).mean(), alike)
    return x + 1.2 * strength * spread * torch.randn_like(x)


def gain(x: Tensor, strength: Tensor) -> Tensor:
    """Let scales and offsets drift, together or column by column, as those of sensors do."""
    together = (uniform(x) < 0.5).to(x)
    scale = torch.randn_like(x).lerp(torch.randn_like(together), together)
    offset = torch.randn_like(x).lerp(torch.randn_like(together), together)
    return x * (0.6 * strength * scale).exp() + 0.6 * strength * x.std(0) * offset


def dropout(x: Tensor, strength: Tensor) -> Tensor:
    """Make some cells stick at their column's lowest, middle or highest value."""
    levels = torch.stack([torch.zeros_like(x[0]), lower_median(x, 0), torch.ones_like(x[0])])
    stuck = levels[torch.randint(len(levels), (len(x),))]
    share = 0.3 * strength * uniform(x, 0.3)
    return stuck.where(_random_cells(x, share), x)


def swap(x: Tensor, strength: Tensor) -> Tensor:
    """Replace some cells with those of random rows."""
    donor_rows = torch.randint(len(x), x.shape).to(x.device)
    return x.gather(0, donor_rows).where(_random_cells(x, 0.3 * strength), x)


FAMILIES = {family.__name__: family for family in (noise, gain, dropout, swap)}
