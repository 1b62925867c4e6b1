"""Fitting feedback's dead band, inside which the controller does nothing.

A small network learns to tell inputs that met the trainer's disturbances from two other kinds:
clean inputs, and inputs with faults that the controller didn't practise on, such as swapped
channels, turns and occlusion. Control acts where its log-odds are above an edge.

The edge is lowered step by step, until a fifth of the clean held-out samples lie outside the band.
It stops earlier if the next step would cost more than `max_drop` on those samples, or on faults
that look clean. The summary gives the share that it reached as `controlled`.

Corrections alone gain nothing on a clean picture, so they act only where damage is over four times
as likely as not. If `minutes` is short, their edge is also put beyond every held-out sample, which
saves running the model on those.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.control import DeadBandLaw
from selfhealing.api.cost import Allowance, CleanCost, upper_confidence_bound
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Fitting
from selfhealing.plugins.feedback import samples
from selfhealing.plugins.feedback.design import corrects, steers
from selfhealing.plugins.feedback.effort import Effort
from selfhealing.plugins.feedback.law import FeedbackLaw

SHARES = (0, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, 0.15, 0.2)
"""The shares of clean samples to try outside the dead band. On corrupted training images, a
ResNet-20 gained nothing by more than a fifth."""
_LEAST_LOG_ODDS = 1.5
"""Clean photographs from another source than the fit's mostly stay below this."""
_TAIL_HARM = 1.6
"""The oddest of the faults that look clean lose about this many times as much as all of them."""


@dataclass(frozen=True)
class Edges:
    """The edge for each of `SHARES`, what each costs, and the last that is allowed."""

    values: Tensor
    costs: list[CleanCost]
    closed: CleanCost
    """The cost that remains if feedback acts on no sample by itself."""
    shares: Tensor
    """The share of the held-out samples that each really controls."""
    within_allowance: int
    """The last step that the clean samples allow."""
    chosen: int
    """The last step that faults allow too."""


@dataclass(frozen=True)
class Trial:
    """Each damaged sample's credit without and with control, as (copies, samples)."""

    plain: Tensor
    controlled: Tensor
    oddness: Tensor
    nearer: Tensor
    """How much nearer control brings the output to that on the clean sample."""

    def nearer_at(self, edge: Tensor) -> Tensor:
        return (self.nearer * (self.oddness > edge)).mean(0)

    def at(self, edge: Tensor) -> Tensor:
        """Return each sample's mean credit, if control acts above `edge`."""
        return self.controlled.where(self.oddness > edge, self.plain).mean(0)


def edges_at(oddness: Tensor, shares: Sequence[float]) -> Tensor:
    """Return, for each share, the edge that this share of the samples lies above."""
    return oddness.sort(descending=True).values[[int(share * len(oddness)) for share in shares]]


@dataclass(frozen=True)
class BandFit:
    """Fits the dead band of a trained law, which acts on every sample until an edge is set."""

    fitting: Fitting
    healed: ClosedLoop
    law: DeadBandLaw
    held: HeldOut
    effort: Effort

    def learn(self) -> None:
        """Train the network that tells what the controller practised on from all else."""
        fitting, sites = self.fitting, self.healed.sites
        clean = samples.drawn(fitting.data.samples, self.effort.dead_band)
        # Few samples meet damage many times each.
        repeated = clean.part(clean.by_size(torch.arange(self.effort.dead_band) % len(clean)))
        vary = partial(samples.varied, fitting, sites) if corrects(fitting.settings) else None

        def errors(damage: samples.Damage) -> Tensor:
            def change(inputs: Any) -> Any:
                return damage(vary(inputs) if vary else inputs)

            return self.errors(samples.to_learn_from(fitting, repeated, change))

        self.law.dead_band.fit(
            self.errors(samples.to_learn_from(fitting, repeated if vary else clean, vary)),
            errors(partial(samples.disturbed, fitting)),
            errors(partial(samples.faulted, fitting, sites)),
        )

    def edges(self, allowance: Allowance) -> Edges:
        """Return the edges to choose from, with the lowest that does no harm."""
        if self.effort.scored is not None:
            return self._outermost_edge()
        oddness, aligned = self._gates(self.held.inputs)
        uniform = oddness[: len(self.held)]
        values = edges_at(uniform, SHARES)
        if not steers(self.fitting.settings):
            values = values.clamp(min=self.law.dead_band.at_log_odds(_LEAST_LOG_ODDS))
        everywhere = self.held.cost(self.healed, aligned | (oddness > values[-1]))
        costs = [everywhere.where(aligned | (oddness > edge)) for edge in values]
        allowed = allowance.last_accepted(costs)
        harm = self._harm_on_faults(values[-1])
        harmless = sum(share * harm <= allowance.max_drop for share in SHARES) - 1
        shares = (uniform > values[:, None]).double().mean(1)
        return Edges(
            values, costs, everywhere.where(aligned), shares, allowed, min(allowed, harmless)
        )

    def _outermost_edge(self) -> Edges:
        """Return the edge that no held-out sample lies above, whose cost takes no pass to know."""
        assert self.held.samples is not None
        oddness = self._gates(samples.to_judge(self.fitting, self.held.samples))[0]
        edge = oddness.amax(0, keepdim=True).clamp(
            min=self.law.dead_band.at_log_odds(_LEAST_LOG_ODDS)
        )
        none = torch.zeros(0, dtype=torch.long)
        cost = CleanCost(torch.zeros(len(oddness)), none, none, none, unit=self.held.task.unit)
        return Edges(edge, [cost], cost, torch.zeros(1), 0, 0)

    def trial(self, damage: samples.Damage, up_to: Tensor | float = torch.inf) -> Trial:
        """Judge damaged copies of the held-out samples. Those odder than `up_to` aren't run."""
        held, rows = self.held, []
        for batches in samples.damaged_copies(self.fitting, held, self.effort.tried, damage):
            oddness, aligned = self._gates(batches)
            oddness = oddness.where(~aligned, torch.inf)
            plain, controlled = (
                held.scores_among(model, batches, ~(oddness > up_to))
                for model in (self.fitting.model, self.healed)
            )
            credits = held.right(plain), held.right(controlled)
            nearer = held.distance(plain) - held.distance(controlled)
            rows.append(torch.stack([*credits, oddness, nearer]).double())
        return Trial(*torch.stack(rows, 1))

    def _harm_on_faults(self, lowest_edge: Tensor) -> float:
        """Bound what control costs on a fault that the dead band can't tell from clean data.

        Such inputs are controlled as often as clean ones, but the model is less sure of them.
        """
        trial = self.trial(partial(samples.faulted, self.fitting, self.healed.sites), lowest_edge)
        lost = (trial.plain - trial.controlled)[trial.oddness <= lowest_edge]
        return _TAIL_HARM * upper_confidence_bound(lost) if len(lost) else 0.0

    def _gates(self, batches: Iterable[Any]) -> tuple[Tensor, Tensor]:
        """Return each sample's oddness, and whether the law takes it for a shifted one."""
        errors = self.errors(batches)
        oddness = self.law.dead_band(errors).cpu()
        if not isinstance(self.law, FeedbackLaw) or self.law.alignment is None:
            return oddness, torch.zeros_like(oddness, dtype=torch.bool)
        return oddness, self.law.alignment(errors).cpu()

    def errors(self, batches: Iterable[Any]) -> Tensor:
        """Return the errors that the dead band reads."""
        rollouts = (self.fitting.rollout(self.healed.sites, inputs) for inputs in batches)
        return torch.cat([self.law.first_errors(rollout) for rollout in rollouts])
