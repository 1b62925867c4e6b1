"""Fitting feedback, in the order of `fit_feedback`.

After training, the dead band is narrowed step by step for as long as `max_drop` allows, until a
fifth of the clean held-out samples lie outside it. The summary gives that share as `controlled`. If
that keeps less than half of the gain on disturbed held-out samples, `heal` warns you and says what
a larger `max_drop` would give. If there is no gain, it returns a controller that does nothing.

With `shifted`, part of each batch has clean inputs made to resemble them in their channels' means
and spectra. In the second half of training another part has the shifted inputs themselves, with the
healed model's own answers made surer. `max_drop` still holds on clean inputs.

`detect` reads the errors at every site. It is calibrated on the held-out samples, so on clean
inputs like those it is at most 0.05 for about 5% of them. That takes 40 distinct samples in all.
"""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import inf, sqrt

import torch
from torch import Tensor

from selfhealing.api.allowance import larger_max_drop, warn_of_nothing, warn_of_too_few
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.control import DeadBandLaw, DetectingLaw, Site
from selfhealing.api.cost import NO_COST, Allowance, CleanCost
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Fitting
from selfhealing.plugins.feedback import samples

_ALLOWANCE = Allowance(0.01)
"""The clean accuracy that feedback may cost, unless `max_drop` is given."""
_CONTROLLED_SHARES = (0, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.15, 0.2)
"""The shares of clean samples to try outside the dead band. On corrupted training images, a
ResNet-20 gained nothing by more than a fifth."""
_ONE_SIDED_95 = 1.645
"""The normal distribution's 95% quantile."""


def fit_feedback(fitting: Fitting, sites: Sequence[Site]) -> ClosedLoop:
    """Train a law under disturbances, and let it act on as many samples as `max_drop` allows."""
    samples.fill_in_labels_and_bounds(fitting)
    allowance = fitting.settings.allowance(_ALLOWANCE)
    held = fitting.hold_out(allowance)

    # The clean statistics at each site define the error. An untrained law changes nothing.
    healed = fitting.close_loop(sites, samples.for_statistics(fitting))
    if not isinstance(law := healed.law, DeadBandLaw):
        raise InputError("without a threat, a trained controller's law must be a DeadBandLaw")

    if warn_of_too_few(len(held), allowance):
        _switch_off(healed, law)
    else:
        healed.add_to_summary(**fitting.train(healed, held))
        cost_everywhere = held.cost(healed)
        oddness = _fit_dead_band(fitting, healed, law, held)
        # Each edge lets one of the shares of clean samples be controlled, the smallest first.
        ranked = oddness[: len(held)].sort(descending=True).values
        edges = [ranked[int(share * len(ranked))] for share in _CONTROLLED_SHARES]
        costs = [cost_everywhere.where(oddness > edge) for edge in edges]
        step = _last_allowed(costs, allowance)

        accuracies = _accuracies_when_disturbed(fitting, healed, law, held, edges[step], edges[-1])
        law.dead_band.edge.fill_(edges[step])
        # Where the allowance stopped the search, these samples show no lower bound than it.
        least_bound = allowance.max_drop if step < len(edges) - 1 else -inf
        healed.add_to_summary(
            **costs[step].figures(least_bound),
            trained=1.0,
            controlled=float((ranked > edges[step]).double().mean()),
        )
        _judge_gain(fitting, healed, law, accuracies, costs, allowance)

    fit_detector(fitting, healed, held)
    return healed


def _fit_dead_band(fitting: Fitting, healed: ClosedLoop, law: DeadBandLaw, held: HeldOut) -> Tensor:
    """Learn what damage looks like at the first site. Return each held-out sample's oddness."""

    def errors(batches: Iterable[Tensor]) -> Tensor:
        rollouts = (fitting.rollout(healed.sites[:1], inputs) for inputs in batches)
        return torch.cat([law.first_errors(rollout.uncontrolled()[0][0]) for rollout in rollouts])

    some, shifted = samples.for_detection(fitting, healed), fitting.data.shifted
    damaged = errors(samples.batches(fitting, held, some, disturb=True))
    if shifted is not None:  # a third of the damage, as in training
        drawn = shifted.part(torch.randint(len(shifted), (len(some) // 2,)))
        damaged = torch.cat([damaged, errors(samples.batches(fitting, held, drawn))])
    law.dead_band.fit(errors(samples.batches(fitting, held, some)), damaged)
    oddness: Tensor = law.dead_band(errors(held.inputs)).cpu()
    return oddness


def _last_allowed(costs: Sequence[CleanCost], allowance: Allowance) -> int:
    """Return the step before the first that costs too much.

    Stopping at the first keeps the risk of the whole search that of one test.
    """
    for step, cost in enumerate(costs):
        if not allowance.accepts(cost):
            return max(0, step - 1)
    return len(costs) - 1


def _accuracies_when_disturbed(
    fitting: Fitting, healed: ClosedLoop, law: DeadBandLaw, held: HeldOut, *edges: Tensor
) -> Tensor:
    """Return each sample's share of right disturbed copies: undefended, and at each edge."""
    draws = []
    for damaged in samples.disturbed_copies(fitting, held):
        right = [held.right(held.scores(fitting.model, damaged))]
        for edge in edges:
            law.dead_band.edge.fill_(edge)
            right.append(held.right(held.scores(healed, damaged)))
        draws.append(torch.stack(right).double())
    return torch.stack(draws).mean(0)


def _judge_gain(
    fitting: Fitting,
    healed: ClosedLoop,
    law: DeadBandLaw,
    accuracies: Tensor,
    costs: Sequence[CleanCost],
    allowance: Allowance,
) -> None:
    """Switch off a law that gains nothing, and tell the user if `max_drop` holds it back."""
    undefended, allowed, narrowest = accuracies
    before, after = float(undefended.mean()), float(allowed.mean())
    healed.add_to_summary(disturbed_before=before, disturbed_after=after)
    costliest = max(costs, key=allowance.needed_for)
    offer = (
        f"With {larger_max_drop(costliest, allowance)} it would reach {narrowest.mean():.1%}, and "
        f"cost {allowance.objection(costliest)}"
    )
    gain, forgone = allowed - undefended, narrowest - allowed
    if fitting.data.shifted is None and not _is_significant(gain):
        _switch_off(healed, law)
        healed.add_to_summary(disturbed_before=before, disturbed_after=before)
        remedy = "give more data, or disturbances that suit it"
        if _is_significant(narrowest - undefended):
            remedy = f"give more data. {offer}"
        warn_of_nothing("feedback wins back no accuracy on disturbed held-out samples", remedy)
    elif _is_significant(forgone) and gain.mean() < forgone.mean():
        warnings.warn(
            f"within max_drop, feedback lifts accuracy on disturbed held-out samples only from "
            f"{before:.1%} to {after:.1%}. {offer}",
            stacklevel=1,
        )


def _is_significant(gains: Tensor) -> bool:
    """Return whether the mean gain is above 0 with 95% confidence, by the normal approximation."""
    return bool(gains.mean() > _ONE_SIDED_95 * gains.std() / sqrt(len(gains)))


def _switch_off(healed: ClosedLoop, law: DeadBandLaw) -> None:
    """Put every sample inside the dead band, and drop the figures that then no longer hold."""
    law.dead_band.edge.fill_(inf)
    figures = healed.recipe.tuning
    kept = {name: value for name, value in figures.items() if name == "samples_seen"}
    healed.recipe = replace(healed.recipe, tuning=kept)
    healed.add_to_summary(**NO_COST, trained=0.0, controlled=0.0)


def fit_detector(fitting: Fitting, healed: ClosedLoop, held: HeldOut) -> None:
    """Fit `detect` on the errors at every site, and calibrate it on the held-out samples."""
    law = healed.law
    assert isinstance(law, DetectingLaw)
    assert held.samples is not None

    def errors(part: Samples, disturb: bool = False) -> Tensor:
        batches = samples.batches(fitting, held, part, disturb)
        rollouts = (fitting.rollout(healed.sites, inputs) for inputs in batches)
        return torch.cat([law.with_errors(rollout)[1] for rollout in rollouts])

    some = samples.for_detection(fitting, healed)
    # A law that was trained against a threat has no disturbances to learn damage from.
    damaged = None if fitting.settings.threat else errors(some, disturb=True)
    law.detector.fit(errors(some), damaged, errors(held.samples))
