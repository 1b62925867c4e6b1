"""Statistics of a picture's detail, which tell noise, outliers, blur and blocks apart."""

import torch
from torch import Tensor
from torch.nn import functional

_MOST_SCALES, _LEAST_SIDE = 5, 4
"""Each scale has half the side of the one before it. The coarsest has at least this side."""
_FLOOR = 4e-3
"""Added to each size, in standard deviations. It is about a quarter of a step of 8 bits."""


def scale_count(grid: tuple[int, ...]) -> int:
    return min(_MOST_SCALES, max(1, (min(grid) // _LEAST_SIDE).bit_length()))


def detail_statistics(pictures: Tensor, scales: int) -> Tensor:
    """Map (batch, channels, height, width) to three log sizes of each kind of difference.

    At each scale the grey values differ along four directions and across both axes, and the
    colour along both axes. The sizes lean to large, to typical and to small differences.
    """
    pictures = at_least(pictures, 2**scales, 2**scales)
    sizes = []
    for scale in range(scales):
        pictures = functional.avg_pool2d(pictures, 2) if scale else pictures
        sizes += [_sizes(differences) for differences in _differences(pictures)]
    return (torch.cat(sizes, 1) + _FLOOR).log()


def at_least(pictures: Tensor, height: int, width: int) -> Tensor:
    """Repeat the last row and column up to this size. A traced graph does that at any size."""
    # The tracers keep `max` free. `torch.sym_max` of two fixed sizes can't compile in torch 2.10.
    rows, columns = max(0, height - pictures.shape[2]), max(0, width - pictures.shape[3])
    if torch.compiler.is_compiling() or rows or columns:
        return functional.pad(pictures, [0, columns, 0, rows], mode="replicate")
    return pictures


def _differences(pictures: Tensor) -> list[Tensor]:
    """Return the differences of the grey values and of any colour, as (batch, kinds, ...)."""
    grey = pictures.mean(1)
    here, right = grey[:, :-1, :-1], grey[:, :-1, 1:]
    below, across = grey[:, 1:, :-1], grey[:, 1:, 1:]
    down = below - here
    of_grey = [down, right - here, across - here, below - right, across - right - down]
    if pictures.shape[1] == 1:
        return [torch.stack(of_grey, 1)]
    colour = pictures[:, 1:] - pictures[:, :-1]
    corner = colour[..., :-1, :-1]
    of_colour = [colour[..., 1:, :-1] - corner, colour[..., :-1, 1:] - corner]
    return [torch.stack(of_grey, 1), torch.stack(of_colour, 1)]


def _sizes(differences: Tensor) -> Tensor:
    """Return the power means of order 2, 1 and ½. The small term keeps their gradients finite."""
    magnitudes = differences.flatten(2).abs() + 1e-8
    large, small = magnitudes.square().mean(2).sqrt(), magnitudes.sqrt().mean(2).square()
    return torch.cat([large, magnitudes.mean(2), small], 1)
