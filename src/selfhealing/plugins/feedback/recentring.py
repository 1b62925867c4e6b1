"""Pulling a picture's inner states back to where those of clean pictures lie.

Damage, and what a correction leaves of it, drives some features alike at every position. So at each
inner site, with d the gap between a feature's mean over the positions and its clean mean,

    x ← x − s(e) (d − clip(d, −κσ, κσ))

Here σ is the deviation of that mean among clean pictures, and a policy sets the strength s from the
errors e at the input. A feature within its usual range is left alone, which spares the content.
"""

from collections.abc import Sequence
from math import ceil

import torch
from torch import Tensor

from selfhealing.api.control import Site
from selfhealing.plugins.feedback.statistics import CleanStatistics

_USUAL_RANGE = 1.5
"""κ."""
_MOST_SITES, _DEPTH = 4, 0.75
"""More sites gain nothing. Beyond this share of the blocks, features stand for classes, and those
that the fit didn't see would be pulled towards those that it saw."""


def recentred_sites(blocks: Sequence[Site]) -> list[Site]:
    """Choose a few of the model's blocks, evenly among the earlier ones that have positions."""
    early = [site for site in blocks[: ceil(_DEPTH * len(blocks))] if site.positions > 1]
    places = torch.linspace(0, len(early) - 1, min(_MOST_SITES, len(early))).round().long()
    return [early[place] for place in places.tolist()]


def recentred(state: Tensor, clean: CleanStatistics, strength: Tensor) -> Tensor:
    """Apply the equation to (batch, positions, features), with a strength for each sample."""
    assert clean.mean_spread is not None
    gap = (state.mean(1).to(clean.mean.dtype) - clean.mean) / clean.std
    gap, reach = gap - clean.centre[: len(clean.mean)], _USUAL_RANGE * clean.mean_spread
    excess = gap - gap.maximum(-reach).minimum(reach)
    shift = (strength[:, None] * clean.std * excess).nan_to_num(0, 0, 0)
    return state - shift.to(state.dtype)[:, None]
