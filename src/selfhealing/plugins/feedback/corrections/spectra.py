"""Fourier transforms of pictures in real numbers, which every exporter can follow."""

from math import pi

import torch
from torch import Tensor


def spectrum(values: Tensor) -> Tensor:
    """Transform the last two axes. A new last axis holds the real and the imaginary part."""
    return torch.view_as_real(torch.fft.rfft2(values))


def inverse(coefficients: Tensor, like: Tensor) -> Tensor:
    """Undo `spectrum`, for values with the height and width of `like`."""
    values: Tensor = torch.fft.irfft2(
        torch.view_as_complex(coefficients.contiguous()), like.shape[-2:]
    )
    return values


def power(coefficients: Tensor) -> Tensor:
    return coefficients[..., 0].square() + coefficients[..., 1].square()


def frequencies(like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the vertical and the horizontal frequency of each coefficient, in cycles a pixel."""
    height, width = like.shape[-2:]
    rows = torch.arange(height, device=like.device).to(like.dtype) / height
    columns = torch.arange(width // 2 + 1, device=like.device).to(like.dtype) / width
    return rows.minimum(1 - rows)[:, None], columns


def radial_frequency(like: Tensor) -> Tensor:
    rows, columns = frequencies(like)
    return (rows.square() + columns.square()).sqrt()


def laplacian_response(like: Tensor) -> Tensor:
    """Return the gain of the five-point Laplacian at each frequency."""
    rows, columns = frequencies(like)
    return 4 - 2 * torch.cos(2 * pi * rows) - 2 * torch.cos(2 * pi * columns)
