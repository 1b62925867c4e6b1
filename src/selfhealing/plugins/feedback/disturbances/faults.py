"""Families of damage that the controller doesn't practise on, and mostly can't undo.

They change where things are or what they are, and not only their statistics. The dead band learns
from them where control would do harm. Each has the form of a family in `grids.py` or `columns.py`.
"""

import torch
from torch import Tensor

from selfhealing.plugins.feedback.disturbances.grids import uniform


def _positions(x: Tensor) -> list[Tensor]:
    """Return each position's coordinate from -1 to 1 along each axis, shaped to broadcast."""
    axes = [(torch.arange(size).to(x) + 0.5) * 2 / size - 1 for size in x.shape[2:]]
    return [axis[None, None] for axis in torch.meshgrid(axes, indexing="ij")]


def mixing(x: Tensor, strength: Tensor) -> Tensor:
    """Replace each channel by a random one, and perhaps lose some."""
    shape = len(x), x.shape[1], *[1] * (x.ndim - 2)
    sources = torch.randint(x.shape[1], shape, device=x.device)
    permuted = torch.rand(shape, device=x.device).argsort(1)
    sources = permuted.where(uniform(x) < 0.6, sources)
    # One channel is always kept, since an input with none says nothing about harm.
    kept = (torch.rand(shape, device=x.device) > 0.15) | (permuted == 0)
    return x.gather(1, sources.expand_as(x)).where(kept, uniform(x).round())


def folding(x: Tensor, strength: Tensor) -> Tensor:
    """Reflect the values about a random level, above it or everywhere."""
    level = uniform(x, -0.4, 0.9).clamp(min=0)
    reflected = (1 - x).where(uniform(x) < 0.6, 2 * level.clamp(min=0.4) - x)
    return reflected.where(x >= level, x)


def moving(x: Tensor, strength: Tensor) -> Tensor:
    """Turn, mirror, scale and shift the sample. What comes into view is flat, or wraps around."""
    axes = x.ndim - 2
    turns = torch.linalg.qr(torch.randn(len(x), axes, axes)).Q * torch.randn(len(x), 1, axes).sign()
    is_square = torch.rand(len(x), 1, 1) < 0.4  # by right angles alone, which loses no detail
    turns = (turns.sign() * (turns.abs() == turns.abs().amax(2, keepdim=True))).where(
        is_square, turns
    )
    scale = (strength.cpu().view(-1, 1, 1) * torch.randn(len(x), 1, 1) * 0.4 * ~is_square).exp()
    shift = torch.randn(len(x), axes, 1) * 0.4 * (torch.rand(len(x), 1, 1) < 0.5)
    positions = torch.cat(_positions(x), 1).flatten(2)
    sources = (scale * turns).to(x) @ positions + shift.to(x)
    sizes = torch.tensor(x.shape[2:], device=x.device)[:, None]
    steps = ((sources + 1) * sizes / 2).floor().long() % sizes
    strides = torch.tensor(x[0, 0].contiguous().stride(), device=x.device)[:, None]
    index = (steps * strides).sum(1, keepdim=True).expand(-1, x.shape[1], -1)
    moved = x.flatten(2).gather(2, index).view_as(x)
    inside = (sources.abs() <= 1).all(1).view(len(x), 1, *x.shape[2:]) | (uniform(x) < 0.3)
    return moved.where(inside, uniform(x, -1, 1).clamp(min=0))


def covering(x: Tensor, strength: Tensor) -> Tensor:
    """Cover a box with a flat value, or with that part of another sample."""
    box = torch.ones_like(x[:, :1], dtype=torch.bool)
    for position in _positions(x):
        box &= (position - uniform(x, -0.6, 0.6)).abs() < strength * uniform(x, 0.3, 1)
    cover = x.roll(1, 0).where(uniform(x) < 0.25, uniform(x, -0.7, 1.3).clamp(0, 1))
    return cover.where(box, x)


def swapped_columns(x: Tensor, strength: Tensor) -> Tensor:
    """Put other columns' values in the place of some."""
    others = x.gather(1, torch.rand_like(x).argsort(1))
    return others.where(torch.rand_like(x) < strength * uniform(x), x)


def reversed_columns(x: Tensor, strength: Tensor) -> Tensor:
    """Let some columns run the other way."""
    return (1 - x).where(torch.rand_like(x) < strength * uniform(x), x)


ON_GRIDS = {family.__name__: family for family in (mixing, folding, moving, covering)}
ON_COLUMNS = {family.__name__: family for family in (swapped_columns, reversed_columns)}
