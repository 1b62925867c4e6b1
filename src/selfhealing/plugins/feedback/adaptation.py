"""Adapting a trained law to `shifted`, the unlabelled inputs from where the model will run.

Samples like them get the maps of `alignment.py` in place of feedback, since maps on top of feedback
did worse than either alone. Feedback stays in charge of pictures and signals where it knows their
damage and does clearly better. A table's maps aren't refined, which cost accuracy on sensor drift.

The gate then opens step by step for as long as `max_drop` holds on clean held-out samples, and the
dead band gets what is left of that allowance. The summary gives the share of the shifted inputs
that the gate passes as `aligned`.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.models.prepared import as_logits
from selfhealing._internal.models.probabilities import gives_probabilities
from selfhealing.api.cost import Allowance
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.scores import class_scores, placement, score_tensor
from selfhealing.api.tasks import Classes
from selfhealing.plugins.feedback import samples
from selfhealing.plugins.feedback.alignment import Alignment
from selfhealing.plugins.feedback.dead_band import BandFit, edges_at
from selfhealing.plugins.feedback.law import FeedbackLaw
from selfhealing.plugins.feedback.shift_maps import Plant, fit_maps

_FOR_REFERENCE = 1000
"""The clean moments of each class are taken on this many samples."""
_BATCH, _FEWEST_BATCHES = 32, 8
"""Shifted inputs come in small batches, since some of those are kept back for each trial."""
_USUAL_BAND = 0.95
"""A shifted input counts as known damage if it is odder than this share of clean ones."""
_SHARES = (0, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5)
"""The shares of clean samples to try behind the gate."""
_LOWEST_EDGE = -3.0
"""In log-odds: a sample that is twenty times likelier clean than shifted is always left alone."""


def adapt(band: BandFit, shifted: Samples, allowance: Allowance) -> None:
    """Give the law an alignment to `shifted`, or say that nothing shows it to help."""
    fitting, law = band.fitting, band.law
    if not isinstance(law, FeedbackLaw):
        raise InputError("shifted needs the feedback controller")
    shifted = samples.drawn(shifted, band.effort.shifted)
    size = min(_BATCH, samples.pass_size(fitting), max(2, len(shifted) // _FEWEST_BATCHES))
    batches = list(samples.to_learn_from(fitting, shifted, size=size))
    clean = samples.drawn(fitting.data.samples, min(_FOR_REFERENCE, band.effort.statistics))
    clean_batches = list(samples.to_learn_from(fitting, clean))

    alignment = Alignment(band.healed.sites, law.dead_band.sizes).to(law.dead_band.edge)
    errors, held_errors = band.errors(batches), band.errors(band.held.inputs)
    plant = _plant(band)
    usual_edge = law.dead_band(held_errors).quantile(_USUAL_BAND)
    rival = None
    if _is_on_grid(band) and law.dead_band(errors).median() > usual_edge:
        rival = torch.cat([plant.read(law(plant.rollout(batch))) for batch in batches])
    if not fit_maps(alignment, plant, clean_batches, batches, rival):
        kept = "so they change nothing" if rival is None else "beyond what feedback does for them"
        warnings.warn(
            f"nothing shows that adapting to the shifted inputs helps, {kept}", stacklevel=1
        )
        band.healed.add_to_summary(aligned=0.0)
        return

    clean = samples.drawn(fitting.data.samples, band.effort.dead_band)
    clean_errors, disturbed_errors = (
        band.errors(samples.to_learn_from(fitting, clean, damage))
        for damage in (None, partial(samples.disturbed, fitting))
    )
    alignment.gate.train_network(errors, clean_errors, disturbed_errors)
    law.alignment = alignment
    _open_gate(band, alignment, held_errors, allowance)
    band.healed.add_to_summary(aligned=float(alignment(errors).double().mean()))


def _open_gate(
    band: BandFit, alignment: Alignment, held_errors: Tensor, allowance: Allowance
) -> None:
    """Lower the gate's edge for as long as `allowance` holds."""
    odds = alignment.gate.log_odds(held_errors).cpu()
    edges = edges_at(odds[: len(band.held)], _SHARES).clamp(min=_LOWEST_EDGE)
    alignment.edge.fill_(-torch.inf)
    everywhere = band.held.cost(band.healed)
    step = allowance.last_accepted(everywhere.where(odds > edge) for edge in edges)
    alignment.edge.fill_(edges[step])


def _is_on_grid(band: BandFit) -> bool:
    """Return whether the inputs are anything but the rows of a table."""
    return any(site.positions > 1 for site in band.healed.sites)


def _plant(band: BandFit) -> Plant:
    sites = band.healed.sites
    return Plant(
        sites,
        partial(band.fitting.rollout, sites),
        _reader(band),
        classifies=isinstance(band.held.task, Classes),
        refining=band.effort.refining if _is_on_grid(band) else 0,
    )


def _reader(band: BandFit) -> Callable[[Any], Tensor]:
    """Return the function from the model's output to its scores, with classes' as logits."""
    model, task = band.fitting.model, band.held.task
    example = band.fitting.data.example[:4].to(*placement(model))
    if isinstance(task, Classes) and gives_probabilities(model, example):
        return lambda output: class_scores(as_logits(score_tensor(output)))
    return task.read
