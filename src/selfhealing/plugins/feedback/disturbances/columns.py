"""Families of damage to the rows of a table, as (samples, columns) from 0 to 1."""

import torch
from torch import Tensor

from selfhealing._internal.torch.precision import lower_median
from selfhealing.plugins.feedback.disturbances.grids import uniform


def _some(x: Tensor, share: Tensor) -> Tensor:
    return torch.rand_like(x) < share


def noise(x: Tensor, strength: Tensor) -> Tensor:
    """In proportion to each column's spread, or alike in all of them."""
    spread = x.std(0).lerp(x.std(0).mean(), (uniform(x) < 0.5).to(x))
    return x + 1.2 * strength * spread * torch.randn_like(x)


def gain(x: Tensor, strength: Tensor) -> Tensor:
    """Scales and offsets drift, together or column by column, as sensors' do."""
    together = (uniform(x) < 0.5).to(x)
    scale, offset = (torch.randn_like(x).lerp(torch.randn_like(together), together) for _ in "12")
    return x * (0.6 * strength * scale).exp() + 0.6 * strength * x.std(0) * offset


def dropout(x: Tensor, strength: Tensor) -> Tensor:
    """Some cells stick at the column's lowest, middle or highest value."""
    stuck = torch.stack([torch.zeros_like(x[0]), lower_median(x, 0), torch.ones_like(x[0])])
    return stuck[torch.randint(3, (len(x),))].where(_some(x, 0.3 * strength * uniform(x, 0.3)), x)


def swap(x: Tensor, strength: Tensor) -> Tensor:
    """Some cells are another row's."""
    return x.gather(0, torch.randint(len(x), x.shape).to(x.device)).where(
        _some(x, 0.3 * strength), x
    )


FAMILIES = {each.__name__: each for each in (noise, gain, dropout, swap)}
