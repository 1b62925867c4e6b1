"""A requirement's multipliers, and its part of the Lagrangian."""

from dataclasses import dataclass

import torch
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.requirements import Batch, Part, Requirement

STATE = ("multipliers", "recent", "margin", "centre", "gain")


def columns(values: Tensor, requirement: Requirement, samples: int) -> Tensor:
    """Values in any of their allowed shapes, as (samples, constraints)."""
    return (values[:, None] if values.ndim == 1 else values).expand(samples, len(requirement.names))


@dataclass
class Dual:
    """The Lagrangian has λ·(mean − level), or the mean of λₙ·(valueₙ − level), for each."""

    requirement: Requirement
    multipliers: Tensor
    """(constraints,), or (samples, constraints) for a per-sample requirement."""
    recent: Tensor
    """A moving average of value − level."""
    margin: Tensor
    """How far inside the level to aim. It grows if training runs into overtime."""
    centre: Tensor
    """Subtracted from a contrast's values, which keeps its mean and lowers its noise."""
    gain: Tensor
    """Scales the steps: it rises while a gap stays open, and falls when it is overshot."""
    coefficients: Tensor | None
    pace: Tensor
    """Scales the steps: a multiplier moves a small group further, so it gets shorter ones."""

    @classmethod
    def start(cls, requirement: Requirement, part: Part, at: float) -> "Dual":
        zeros = torch.zeros(len(requirement.names), dtype=torch.float64)
        coefficients, pace = None, zeros + 1
        if requirement.contrast is not None:
            contrast = requirement.contrast(part)
            coefficients = contrast.coefficients()
            pace = (2 * contrast.members.double().mean(0)).clamp(max=1)
            if not pace.all():
                name = requirement.names[int(pace.argmin())]
                raise InputError(f"the {name} can't be measured: it has no training samples")
        multipliers = (zeros.repeat(len(part), 1) if requirement.per_sample else zeros) + at
        # True values behind a proxy move in jumps, and never settle exactly on the level.
        margin = zeros + 0.02 * abs(requirement.level) * (requirement.judged is not None)
        return cls(requirement, multipliers, zeros, margin, zeros, zeros + 1, coefficients, pace)

    @property
    def unit(self) -> float:
        """The size against which a violation counts as small or large."""
        return abs(self.requirement.level) or 1.0

    @property
    def mean(self) -> Tensor:
        """Each constraint's multiplier: the objective's fall for each unit that its level rises."""
        return self.multipliers.mean(0) if self.requirement.per_sample else self.multipliers

    def capped(self, weights: Tensor) -> Tensor:
        """`weights`, scaled down if they add up to more than the requirement allows."""
        total = float(weights.sum())
        return (
            weights * (self.requirement.budget / total)
            if total > self.requirement.budget
            else weights
        )

    def adapt(self, before: Tensor, now: Tensor) -> None:
        """Set the gain from the distance to the level at two checks."""
        # Per-sample multipliers start gently, which spares the model, and may need to go far.
        rise, most, noise = (2.0, 500, 0.0) if self.requirement.per_sample else (1.5, 30, 0.03)
        stuck = (now * before > 0) & (now.abs() > (0.7 * before.abs()).clamp(min=noise * self.unit))
        stuck &= (now > 0) | (self.mean > 0)
        change = torch.where(stuck, rise, torch.where(now * before < 0, 0.5, 1.0))
        self.gain = (self.gain * change).clamp(1, most)

    def terms(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Differentiable (samples, constraints) terms, and the true value − level beside them."""
        requirement, count = self.requirement, len(batch.rows)
        terms = columns(requirement.values(batch), requirement, count)
        if not terms.requires_grad:
            raise InputError(f"{requirement.names[0]} has no gradient: give a smooth stand-in")
        true = terms if requirement.judged is None else requirement.judged(batch)
        true = columns(true.detach(), requirement, count).to("cpu", torch.float64)
        if self.coefficients is not None:
            weights = self.coefficients[batch.rows]
            terms, true = terms * weights.to(terms), (true - self.centre) * weights
        slack = (true if requirement.per_sample else true.mean(0)) - requirement.level
        if not slack.isfinite().all() and batch.losses.isfinite().all():
            raise InputError(f"{requirement.names[0]} gave NaN or infinity on a batch")
        return terms, slack


def weighted(terms: Tensor, weights: Tensor) -> Tensor:
    """The mean of weight·term. A weight of 0 adds no gradient, not even 0·∞."""
    if not weights.any():
        return terms.new_zeros(())
    return (terms * weights.to(terms)).sum() / len(terms)
