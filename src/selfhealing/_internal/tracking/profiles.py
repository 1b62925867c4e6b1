"""A test of whether two sets of samples are alike, from a few stored moments of one of them."""

from collections.abc import Iterable

import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional

from selfhealing.api.reference import Profile
from selfhealing.api.tensors import AnyTensors, parts_of

_POOLS = 32
"""Each tensor of a sample is averaged over this many stretches, and so is its square."""
_ROUNDING = 1e-3
"""A difference under this share of the values' usual size may come from their precision."""


def pooled(batch: AnyTensors) -> Tensor:
    """Return the numbers of each sample that a profile is made of."""
    flat = [part.reshape(len(part), -1).float() for part in parts_of(batch).values()]
    powers = [values**power for values in flat for power in (1, 2)]
    return torch.cat([functional.adaptive_avg_pool1d(part.cpu(), _POOLS) for part in powers], 1)


def profile_of(pooled_batches: Iterable[Tensor]) -> Profile:
    values = torch.cat([*pooled_batches]).double()
    return Profile(values.mean(0), values.var(0) / len(values))


def differ(first: Profile, second: Profile, risk: float) -> bool:
    """Return whether any mean differs by Welch's statistic, with Bonferroni's correction."""
    rounding = (_ROUNDING * first.mean.abs().median()).square() + 1e-30
    error = (first.squared_error + second.squared_error + rounding).sqrt()
    largest = float(((first.mean - second.mean).abs() / error).nan_to_num(torch.inf).max())
    return largest > float(stats.norm.isf(risk / 2 / len(error)))
