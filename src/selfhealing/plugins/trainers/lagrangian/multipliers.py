"""A requirement's Lagrange multipliers, and its part of the Lagrangian.

Multipliers are float64 and stay on the CPU, whatever the model's device.
"""

from math import isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.measurement import by_constraint
from selfhealing.api.requirements import Batch, Contrast, Part, Requirement

PROXY_MARGIN = 0.02
"""A share of the level. True values behind a proxy move in jumps, and never settle on it."""
_SAVED = ("values", "mean_slack", "margin", "tightening", "baseline", "rate_factor")
_STALLED = 0.7
"""A distance from the level that is still this share of what it was has stopped closing."""


class Measured(NamedTuple):
    terms: Tensor
    """(samples, constraints), with a gradient."""
    slack: Tensor
    """The true value − level."""
    true: Tensor
    """Each sample's true values, before any contrast."""


class Multipliers:
    """The Lagrangian has λ·(mean − level), or the mean of λₙ·(valueₙ − level), for each."""

    def __init__(self, requirement: Requirement, part: Part, initial: float) -> None:
        zeros = torch.zeros(len(requirement.names), dtype=torch.float64)
        self.requirement = requirement
        self.values = (zeros.repeat(len(part), 1) if requirement.per_sample else zeros) + initial
        """λ: (constraints,), or (samples, constraints) for a per-sample requirement."""
        self.mean_slack = zeros
        """A moving average of value − level."""
        self.margin = zeros + PROXY_MARGIN * (requirement.scale or abs(requirement.level)) * bool(
            requirement.judged
        )
        """How far inside the level to aim. It grows if training runs into overtime."""
        self.tightening = zeros
        """How much further inside to aim, for the sampling error."""
        self.baseline = zeros
        """Subtracted from a contrast's values, which keeps its mean and lowers its variance."""
        self.rate_factor = zeros + 1
        """Scales the ascent: it rises while a gap stays open, and falls when it is overshot."""
        self.group_factor = zeros + 1
        """Scales the ascent: a multiplier moves a small group further, so it gets shorter steps."""
        self.contrast: Contrast | None = None
        self.coefficient_means = zeros
        if requirement.contrast is not None:
            self.compare_by(requirement.contrast(part))

    def compare_by(self, contrast: Contrast) -> None:
        self.contrast, self.coefficient_means = (
            contrast,
            contrast.signs.double() * (1 - contrast.ratio),
        )
        share = contrast.count(contrast.members) / contrast.sizes.sum().clamp(min=1)
        self.group_factor = (2 * share).clamp(max=1)

    @property
    def inset(self) -> Tensor:
        """How far inside the level the ascent aims, in all."""
        return self.margin + self.tightening

    @property
    def mean(self) -> Tensor:
        """Each constraint's multiplier: the objective's fall for each unit that its level rises."""
        return self.values.mean(0) if self.requirement.per_sample else self.values

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}

    def capped(self, weights: Tensor) -> Tensor:
        """`weights`, scaled down if they add up to more than the requirement allows."""
        total, budget = float(weights.sum()), self.requirement.budget
        return weights * (budget / total) if total > budget else weights

    def adapt(self, before: Tensor, now: Tensor) -> None:
        """Set `rate_factor` from the distance to the level at two checks."""
        # Per-sample multipliers start gently, which spares the model, and may need to go far.
        # A mean is noisy from batch to batch, so a gap of a few hundredths of its level is none.
        rise, most, noise = (2.0, 500, 0.0) if self.requirement.per_sample else (1.5, 30, 0.03)
        open_gap = now.abs() > (_STALLED * before.abs()).clamp(min=noise * self.requirement.unit)
        stalled = (now * before > 0) & open_gap & ((now > 0) | (self.mean > 0))
        change = torch.where(stalled, rise, torch.where(now * before < 0, 0.5, 1.0))
        self.rate_factor = (self.rate_factor * change).clamp(1, most)

    def terms(self, batch: Batch, cells: Tensor | None = None) -> Measured:
        """Measure a batch. Its samples' `cells` are given if the contrast doesn't have them."""
        requirement, count = self.requirement, len(batch.rows)
        terms = by_constraint(requirement.values(batch), requirement, count)
        if not terms.requires_grad:
            raise InputError(f"{requirement.names[0]} has no gradient: give a smooth stand-in")
        true = terms if requirement.judged is None else requirement.judged(batch)
        true = values = by_constraint(true.detach(), requirement, count).cpu().double()
        if self.contrast is not None:
            cells = self.contrast.cell_of[batch.rows] if cells is None else cells
            weights = self.contrast.coefficients.index_select(0, cells)
            terms, true = terms * like(weights, terms), (true - self.baseline) * weights
        slack = (true if requirement.per_sample else true.mean(0)) - requirement.level
        if requirement.conditional:
            slack = (true.nanmean(0) - requirement.level).nan_to_num()
        elif self.contrast is not None:
            slack = slack + self.baseline * self.coefficient_means
        if not isfinite(slack.sum()) and batch.losses.isfinite().all():
            raise InputError(f"{requirement.names[0]} gave NaN or infinity on a batch")
        return Measured(terms, slack, values)


def like(values: Tensor, other: Tensor) -> Tensor:
    """`values` in the type of `other`, and only then on its device, which may lack float64."""
    return values.to(other.dtype).to(other.device)


def weighted(terms: Tensor, weights: Tensor) -> Tensor:
    """The mean of weight·term. A weight of 0 adds no gradient, not even 0·∞."""
    if not weights.any():
        return terms.new_zeros(())
    return (terms * like(weights, terms)).sum() / len(terms)
