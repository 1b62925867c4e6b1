"""What the corrections measure to decide how far to act."""

from torch import Tensor


def deviation(part: Tensor) -> Tensor:
    """Return each picture's root mean square, as (batch, 1, 1, 1). It is never 0."""
    return (part.square().mean((1, 2, 3), keepdim=True) + 1e-10).sqrt()


def ramp(values: Tensor, start: float, end: float) -> Tensor:
    """Rise from 0 at `start` to 1 at `end`."""
    return ((values - start) / (end - start)).clamp(0, 1)
