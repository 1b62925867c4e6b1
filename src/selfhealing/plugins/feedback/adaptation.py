"""Repairing a lasting shift, from unlabelled inputs of it. `shifted=` and a monitor both do this.

If the shift has a cause that can be named, its inverse is the repair. Otherwise a picture gets each
correction that needs no training, brings its statistics a quarter of the way back, and shows a gain
in the model's outputs. The maps of `alignment.py` follow. All this is in place of feedback, since
maps on top of feedback did worse than either alone. Feedback stays in charge of pictures and
signals where it knows their damage and does clearly better. A table's maps aren't refined, which
cost accuracy on sensor drift.

The gate then opens step by step for as long as `max_drop` holds on clean held-out samples, and the
dead band gets what is left of that allowance. The summary gives the share of the shifted inputs
that the gate passes as `aligned`, and any `cause`.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.monitoring.clean import Clean, input_profile
from selfhealing._internal.monitoring.diagnosis import (
    FEWEST_SAMPLES,
    MOST_SAMPLES,
    diagnosis,
    is_shifted,
)
from selfhealing._internal.monitoring.observer import Observer
from selfhealing._internal.tracking.passes import samples_in_a_pass
from selfhealing.api.cause import Cause
from selfhealing.api.control import leave_alone
from selfhealing.api.cost import Allowance, CleanCost
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.plugins.feedback import samples
from selfhealing.plugins.feedback.alignment import Alignment, Shift
from selfhealing.plugins.feedback.corrections.fit import fit_on_clean
from selfhealing.plugins.feedback.dead_band import BandFit, edges_at
from selfhealing.plugins.feedback.design import usual_corrections
from selfhealing.plugins.feedback.law import FeedbackLaw
from selfhealing.plugins.feedback.shift_maps import CleanReference, Plant, fit_maps, is_better

_FOR_REFERENCE = 1000
"""The clean moments of each class are taken on this many samples."""
_BATCH, _FEWEST_BATCHES = 32, 8
"""Shifted inputs come in small batches, since some of those are kept back for each trial."""
_USUAL_BAND = 0.95
"""A shifted input counts as known damage if it is odder than this share of clean ones."""
_MISFIT_LEFT = 0.75**2
"""A correction is tried on the model if it leaves no more of the inputs' squared distance."""
_SHARES = (0, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5)
"""The shares of clean samples to try behind the gate."""
_LOWEST_EDGE = -3.0
"""In log-odds: a sample that is twenty times likelier clean than shifted is always left alone."""


def adapt(
    band: BandFit, shifted: Samples, allowance: Allowance, is_diagnosed: bool = False
) -> CleanCost | None:
    """Give the law an alignment to `shifted`, and return what that costs on clean data.

    If nothing shows it to help, say so and return None. With `is_diagnosed`, the samples are
    known to be damaged, by no cause that has a name.
    """
    fitting, law = band.fitting, band.law
    if not isinstance(law, FeedbackLaw):
        raise InputError("shifted needs the feedback controller")
    fit = _ShiftFit(band, law, samples.drawn(shifted, band.effort.shifted))
    cause = None if is_diagnosed else fit.diagnosed_cause()
    alignment = fit.alignment(Shift(cause=cause)) if cause else fit.corrections_and_maps()
    if alignment is None:
        band.healed.add_to_summary(aligned=0.0)
        return None

    clean = samples.drawn(fitting.data.samples, band.effort.dead_band)
    clean_errors, others = band.errors(samples.to_learn_from(fitting, clean)), None
    if law.dead_band.edge < torch.inf:  # the damage that feedback knows is left to it
        others = band.errors(
            samples.to_learn_from(fitting, clean, partial(samples.disturbed, fitting))
        )
    alignment.gate.train_network(fit.errors, clean_errors, others)
    _install(band, law, alignment)
    cost = _open_gate(band, alignment, fit.held_errors, allowance)
    band.healed.add_to_summary(aligned=(share := float(alignment(fit.errors).double().mean())))
    if cause is not None:
        warnings.warn(
            f"in the shifted inputs, {cause.description}: fix the pipeline. Within max_drop, that "
            f"is undone for {share:.0%} of them",
            stacklevel=1,
        )
    return cost


def undo_everywhere(band: BandFit, cause: Cause) -> CleanCost:
    """Have the law undo `cause` for every sample. Return what that costs on clean data."""
    law = band.law
    assert isinstance(law, FeedbackLaw)
    alignment = Alignment(band.healed.sites, law.dead_band.sizes, Shift(cause=cause))
    _install(band, law, alignment.to(law.dead_band.edge))
    alignment.edge.fill_(-torch.inf)
    band.healed.add_to_summary(aligned=1.0)
    return band.held.cost(band.healed)


def _install(band: BandFit, law: FeedbackLaw, alignment: Alignment) -> None:
    healed, shift = band.healed, alignment.shift
    law.alignment = alignment.eval()
    controller = {**healed.recipe.controller, "shift": shift.model_dump(mode="json")}
    healed.recipe = replace(healed.recipe, controller=controller)
    names = alignment.correctors.names if alignment.correctors else []
    healed.add_to_summary(cause=shift.cause and shift.cause.description, shift_corrections=names)


class _ShiftFit:
    """Finds the repair that goes behind the gate."""

    def __init__(self, band: BandFit, law: FeedbackLaw, shifted: Samples) -> None:
        self.band, self.law, self.sites, fitting = band, law, band.healed.sites, band.fitting
        size = min(_BATCH, samples.pass_size(fitting), max(2, len(shifted) // _FEWEST_BATCHES))
        self.batches = list(samples.to_learn_from(fitting, shifted, size=size))
        self.few = self.batches[: max(1, MOST_SAMPLES // size)]
        self.has_enough = len(shifted) >= FEWEST_SAMPLES
        clean = samples.drawn(fitting.data.samples, min(_FOR_REFERENCE, band.effort.statistics))
        self.clean_batches = list(samples.to_learn_from(fitting, clean))
        self.errors, self.held_errors = band.errors(self.batches), band.errors(band.held.inputs)
        observer = Observer.of(fitting)
        is_on_grid = any(site.positions > 1 for site in self.sites)
        self.plant = Plant(
            self.sites,
            partial(fitting.rollout, self.sites),
            observer.logits_in if observer.classifies else band.held.task.read,
            classifies=observer.classifies,
            refining=band.effort.refining if is_on_grid else 0,
            at_once=fitting.settings.batch_size or samples_in_a_pass(self.sites),
            is_damaged=True,
        )
        self.observer, self.is_on_grid = observer, is_on_grid
        self.bind = partial(fitting.rollout, self.observer.sites)

    def alignment(self, shift: Shift) -> Alignment:
        """Return an alignment that repairs the input, and whose maps do nothing."""
        band = self.law.dead_band
        alignment = Alignment(self.sites, band.sizes, shift).to(band.edge).requires_grad_(False)
        if alignment.correctors is not None:
            fit_on_clean(self.band.fitting, self.sites[0], alignment.correctors)
        return alignment

    def diagnosed_cause(self) -> Cause | None:
        """Find out whether the samples are damaged, and return any cause that has a name."""
        if not self.has_enough:
            return None
        clean = Clean.measured(self.observer, self.bind, self.clean_batches)[0]
        self.plant = replace(self.plant, is_damaged=is_shifted(clean, self.bind, self.few))
        return diagnosis(clean, self.bind, self.few).cause if self.plant.is_damaged else None

    def corrections_and_maps(self) -> Alignment | None:
        reference, rival = CleanReference(self.plant, self.clean_batches), self._rival()
        alignment = self._corrections(reference)
        has_maps = fit_maps(alignment, self._behind(alignment), reference, self.batches, rival)
        if has_maps or (alignment.correctors is not None and rival is None):
            return alignment
        kept = "so they change nothing" if rival is None else "beyond what feedback does for them"
        warnings.warn(
            f"nothing shows that adapting to the shifted inputs helps, {kept}", stacklevel=1
        )
        return None

    def _rival(self) -> Tensor | None:
        """Return feedback's scores on the shifted inputs, if it takes them for damage it knows."""
        band, plant = self.law.dead_band, self.plant
        is_known = band(self.errors).median() > band(self.held_errors).quantile(_USUAL_BAND)
        if not (self.is_on_grid and is_known and band.edge < torch.inf):
            return None
        return torch.cat([plant.read(self.law(plant.rollout(batch))) for batch in self.batches])

    def _corrections(self, reference: CleanReference) -> Alignment:
        """Return an alignment with each correction that helps, after those before it."""
        chosen = self.alignment(Shift())
        corrections = usual_corrections(self.sites) if self.has_enough else ()
        if not corrections:
            return chosen
        misfit_of = self._input_misfit()
        misfit, scores = misfit_of(chosen), None
        for correction in corrections:
            trial = self.alignment(Shift(corrections=(*chosen.shift.corrections, correction)))
            assert trial.correctors is not None
            needs_training = any(True for _ in trial.correctors.parameters())
            if needs_training or not (new_misfit := misfit_of(trial)) < _MISFIT_LEFT * misfit:
                continue
            scores = self.plant.scores(self.few, leave_alone) if scores is None else scores
            new_scores = self._behind(trial).scores(self.few, leave_alone)
            if is_better(self.plant, reference, scores, new_scores):
                chosen, misfit, scores = trial, new_misfit, new_scores
        return chosen

    def _input_misfit(self) -> Callable[[Alignment], float]:
        """Return the function that says how unlike clean ones an alignment leaves the inputs."""
        at_input = replace(self.observer, sites=self.sites[:1])
        profile = input_profile(at_input, self.plant.rollout, self.clean_batches)

        def misfit(alignment: Alignment) -> float:
            rollouts = map(self._behind(alignment).rollout, self.few)
            return profile.misfit(torch.cat([*map(at_input.at_inputs, rollouts)]))

        return misfit

    def _behind(self, alignment: Alignment) -> Plant:
        """Return the model with every input corrected as `alignment` would."""
        if alignment.correctors is None:
            return self.plant
        clean: Any = self.law.projections[0]

        def corrected(state: Tensor) -> Tensor:
            state, every = state.to(clean.mean.dtype), state.new_ones(len(state), dtype=torch.bool)
            return alignment.repaired_input(state, clean.measured(state).error, every)

        return replace(
            self.plant, rollout=lambda batch: self.plant.rollout(batch).with_first_state(corrected)
        )


def _open_gate(
    band: BandFit, alignment: Alignment, held_errors: Tensor, allowance: Allowance
) -> CleanCost:
    """Lower the gate's edge for as long as `allowance` holds. Return the cost there."""
    odds = alignment.gate.log_odds(held_errors).cpu()
    edges = edges_at(odds[: len(band.held)], _SHARES).clamp(min=_LOWEST_EDGE)
    alignment.edge.fill_(edges[-1])
    widest = band.held.cost(band.healed, odds > edges[-1])
    step = allowance.last_accepted(widest.where(odds > edge) for edge in edges)
    alignment.edge.fill_(edges[step])
    return widest.where(odds > edges[step])
