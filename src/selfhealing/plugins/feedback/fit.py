"""Fitting feedback, in the order of `fit_feedback`.

The gain is measured on disturbed held-out samples. If `max_drop` keeps less than half of it, `heal`
warns you and says what a larger one would give. If there is no gain, it returns a controller that
does nothing.

`detect` reads the errors at every site. It is calibrated on the held-out samples, so on clean
inputs like those it is at most 0.05 for about 5% of them. That takes 40 distinct samples in all.
"""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.torch.memory import release_freed_memory
from selfhealing.api.allowance import larger_max_drop, warn_of_nothing, warn_of_too_few
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.control import DeadBandLaw, DetectingLaw, Site
from selfhealing.api.cost import NO_COST, Allowance, is_significant
from selfhealing.api.errors import InputError
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Fitting
from selfhealing.plugins.feedback import samples
from selfhealing.plugins.feedback.adaptation import adapt
from selfhealing.plugins.feedback.corrections.examples import Source
from selfhealing.plugins.feedback.corrections.fit import fit_corrections
from selfhealing.plugins.feedback.dead_band import BandFit, Edges, Trial
from selfhealing.plugins.feedback.design import steers
from selfhealing.plugins.feedback.effort import ALLOWANCE, Effort, Speeds, training_seconds_left
from selfhealing.plugins.feedback.law import FeedbackLaw

_AFTER_CTRL_C = 0.25
"""The share of the usual samples that the steps after training take, if the user is waiting."""
_ENOUGH_FOR_CREDIT = 300
"""A costly model affords fewer disturbed samples than this for measuring the gain."""
_OF_TRAINING = ("samples_seen", "interrupted", "aligned")
"""The figures that still hold when a controller is switched off."""


def fit_feedback(fitting: Fitting, sites: Sequence[Site]) -> ClosedLoop:
    """Train a law under disturbances, and let it act on as many samples as does no harm."""
    speeds = Speeds.rehearsed(fitting, sites) if fitting.settings.minutes else None
    effort = Effort.in_time(fitting, speeds) if speeds else Effort.usual(fitting)
    fitting.data = fitting.data.thinned(effort.kept)
    samples.fill_in_labels_and_bounds(fitting, sites)
    allowance = fitting.settings.allowance(ALLOWANCE)
    held = fitting.hold_out(allowance, effort.held, effort.scored)
    assert held.samples is not None

    # The clean statistics at each site define the error. An untrained law changes nothing.
    healed = fitting.close_loop(sites, samples.for_statistics(fitting, effort.statistics))
    if not isinstance(law := healed.law, DeadBandLaw):
        raise InputError("without a threat, a trained controller's law must be a DeadBandLaw")

    if warn_of_too_few(len(held.samples), allowance):
        _switch_off(healed, law, held)
    else:
        seconds_after = effort.seconds_after(speeds, len(held.samples)) if speeds else None
        _train(fitting, healed, held, effort, seconds_after)
        effort = effort.scaled(_AFTER_CTRL_C) if fitting.interrupted else effort

        band = BandFit(fitting, healed, law, held, effort)
        band.learn()
        if fitting.data.shifted is not None:
            adapt(band, fitting.data.shifted, allowance)
        edges, trial = band.edges(allowance), band.trial(partial(samples.disturbed, fitting))
        _set_edge(healed, law, edges, allowance)
        if not _judge_gain(healed, edges, trial, allowance):
            _switch_off(healed, law, held)
            before = float(trial.plain.mean())
            healed.add_to_summary(disturbed_before=before, disturbed_after=before)
            if _is_aligned(healed):
                healed.add_to_summary(**edges.closed.figures(allowance.max_drop), trained=1.0)

    fit_detector(fitting, healed, held, effort.detection)
    return healed


def _train(
    fitting: Fitting, healed: ClosedLoop, held: HeldOut, effort: Effort, seconds_after: float | None
) -> None:
    """Fit any corrections, and then any steering, which so learns from what they leave."""
    law, has_steering = healed.law, steers(fitting.settings)
    with fitting.stoppable():
        if isinstance(law, FeedbackLaw) and law.chain is not None:
            seconds = training_seconds_left(fitting, seconds_after) / (2 if has_steering else 1)
            source = Source(fitting, healed.sites[0], law.chain, law.picture_errors)
            seen = fit_corrections(source, effort.corrections, seconds)
            law.chain.requires_grad_(False)  # since steering's high rate would ruin it
            healed.add_to_summary(samples_seen=seen)
        if has_steering:
            healed.add_to_summary(**fitting.train(healed, held, seconds_after=seconds_after))
    if fitting.interrupted:
        healed.add_to_summary(interrupted=True)
    law.requires_grad_(False).eval().zero_grad()
    release_freed_memory()


def _is_aligned(healed: ClosedLoop) -> bool:
    return bool(healed.recipe.tuning.get("aligned"))


def _set_edge(healed: ClosedLoop, law: DeadBandLaw, edges: Edges, allowance: Allowance) -> None:
    step = edges.chosen
    law.dead_band.edge.fill_(edges.values[step])
    # Where the allowance stopped the search, these samples show no lower bound than it.
    was_stopped = step == edges.within_allowance < len(edges.values) - 1 or _is_aligned(healed)
    figures = edges.costs[step].figures(allowance.max_drop if was_stopped else -inf)
    healed.add_to_summary(**figures, trained=1.0, controlled=float(edges.shares[step]))


def _judge_gain(healed: ClosedLoop, edges: Edges, trial: Trial, allowance: Allowance) -> bool:
    """Return whether the law gains anything, and tell the user if `max_drop` holds it back."""
    undefended = trial.plain.mean(0)
    allowed, narrowest = trial.at(edges.values[edges.chosen]), trial.at(edges.values[-1])
    before, after = float(undefended.mean()), float(allowed.mean())
    healed.add_to_summary(disturbed_before=before, disturbed_after=after)
    costliest = max(edges.costs, key=allowance.needed_for)
    offer = (
        f"With {larger_max_drop(costliest, allowance)} it would reach {narrowest.mean():.1%}, and "
        f"cost {allowance.objection(costliest)}"
    )
    is_held_back = not allowance.accepts(costliest)
    gain, forgone = allowed - undefended, narrowest - allowed
    # Few samples can't show a gain of ten points by their credit, but can by their outputs.
    is_few = trial.plain.numel() < _ENOUGH_FOR_CREDIT
    is_nearer = is_significant(trial.nearer_at(edges.values[edges.chosen]))
    if not (is_significant(gain) or (is_few and gain.mean() > 0 and is_nearer)):
        remedy = "give more data, or disturbances that suit it"
        if is_held_back and is_significant(narrowest - undefended):
            remedy = f"give more data. {offer}"
        if not _is_aligned(healed):
            warn_of_nothing("feedback wins back no accuracy on disturbed held-out samples", remedy)
        return False
    if is_held_back and is_significant(forgone) and gain.mean() < forgone.mean():
        warnings.warn(
            f"within max_drop, feedback lifts accuracy on disturbed held-out samples only from "
            f"{before:.1%} to {after:.1%}. {offer}",
            stacklevel=1,
        )
    return True


def _switch_off(healed: ClosedLoop, law: DeadBandLaw, held: HeldOut) -> None:
    """Put every sample inside the dead band, and drop the figures that then no longer hold."""
    law.dead_band.edge.fill_(inf)
    kept = {name: value for name, value in healed.recipe.tuning.items() if name in _OF_TRAINING}
    healed.recipe = replace(healed.recipe, tuning=kept)
    healed.add_to_summary(unit=held.task.unit, **NO_COST, trained=0.0, controlled=0.0)


def fit_detector(fitting: Fitting, healed: ClosedLoop, held: HeldOut, count: int) -> None:
    """Fit `detect` on the errors of `count` samples, and calibrate it on the held-out ones."""
    law = healed.law
    assert isinstance(law, DetectingLaw)
    assert held.samples is not None

    def errors(batches: Iterable[Any]) -> Tensor:
        rollouts = (fitting.rollout(healed.sites, inputs) for inputs in batches)
        if isinstance(law, DeadBandLaw) and all(site.is_input for site in healed.sites):
            return torch.cat([law.first_errors(rollout) for rollout in rollouts])
        return torch.cat([law.with_errors(rollout)[1] for rollout in rollouts])

    some, damaged = samples.drawn(fitting.data.samples, count), None
    if not fitting.settings.threat:  # whose trainer has no disturbances to learn damage from
        damaged = errors(samples.to_learn_from(fitting, some, partial(samples.disturbed, fitting)))
    clean = errors(samples.to_learn_from(fitting, some))
    law.detector.fit(clean, damaged, errors(samples.to_judge(fitting, held.samples)))
