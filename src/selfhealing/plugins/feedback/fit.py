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
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.allowance import larger_max_drop, warn_of_nothing, warn_of_too_few
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.control import DeadBandLaw, DetectingLaw, Site
from selfhealing.api.cost import NO_COST, Allowance, CleanCost
from selfhealing.api.errors import InputError
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Fitting
from selfhealing.plugins.feedback import samples
from selfhealing.plugins.feedback.effort import Effort, Speeds

_ALLOWANCE = Allowance(0.01)
"""The clean accuracy that feedback may cost, unless `max_drop` is given."""
_CONTROLLED_SHARES = (0, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.15, 0.2)
"""The shares of clean samples to try outside the dead band. On corrupted training images, a
ResNet-20 gained nothing by more than a fifth."""
_AFTER_CTRL_C = 0.25
"""The share of the usual samples that the steps after training take, if the user is waiting."""
_ONE_SIDED_95 = 1.645
"""The normal distribution's 95% quantile."""


def fit_feedback(fitting: Fitting, sites: Sequence[Site]) -> ClosedLoop:
    """Train a law under disturbances, and let it act on as many samples as `max_drop` allows."""
    speeds = Speeds.rehearsed(fitting, sites) if fitting.settings.minutes else None
    effort = Effort.usual(fitting, speeds)
    fitting.data = fitting.data.thinned(effort.kept)
    samples.fill_in_labels_and_bounds(fitting, sites)
    allowance = fitting.settings.allowance(_ALLOWANCE)
    held = fitting.hold_out(allowance)

    # The clean statistics at each site define the error. An untrained law changes nothing.
    healed = fitting.close_loop(sites, samples.for_statistics(fitting, effort.statistics))
    if not isinstance(law := healed.law, DeadBandLaw):
        raise InputError("without a threat, a trained controller's law must be a DeadBandLaw")

    if warn_of_too_few(len(held), allowance):
        _switch_off(healed, law)
    else:
        seconds_after = effort.seconds_after(speeds, len(held)) if speeds else None
        healed.add_to_summary(**fitting.train(healed, held, seconds_after=seconds_after))
        effort = effort.scaled(_AFTER_CTRL_C) if fitting.interrupted else effort
        cost_everywhere = held.cost(healed)
        oddness = _fit_dead_band(fitting, healed, law, held, effort.detection)
        # Each edge lets one of the shares of clean samples be controlled, the smallest first.
        ranked = oddness[: len(held)].sort(descending=True).values
        edges = [ranked[int(share * len(ranked))] for share in _CONTROLLED_SHARES]
        costs = [cost_everywhere.where(oddness > edge) for edge in edges]
        step = _last_allowed(costs, allowance)

        copies = samples.disturbed_copies(fitting, held, effort.tried)
        accuracies = _credit_when_disturbed(
            fitting, healed, law, held, copies, edges[step], edges[-1]
        )
        law.dead_band.edge.fill_(edges[step])
        # Where the allowance stopped the search, these samples show no lower bound than it.
        least_bound = allowance.max_drop if step < len(edges) - 1 else -inf
        healed.add_to_summary(
            **costs[step].figures(least_bound),
            trained=1.0,
            controlled=float((ranked > edges[step]).double().mean()),
        )
        _judge_gain(fitting, healed, law, accuracies, costs, allowance)

    fit_detector(fitting, healed, held, effort.detection)
    return healed


def _fit_dead_band(
    fitting: Fitting, healed: ClosedLoop, law: DeadBandLaw, held: HeldOut, count: int
) -> Tensor:
    """Learn what damage looks like at the inputs. Return each held-out sample's oddness."""
    some = samples.drawn(fitting.data.samples, count)
    clean, damaged = (
        _first_errors(fitting, healed, law, samples.to_learn_from(fitting, some, disturb))
        for disturb in (False, True)
    )
    law.dead_band.fit(clean, damaged)
    oddness: Tensor = law.dead_band(_first_errors(fitting, healed, law, held.inputs)).cpu()
    return oddness


def _first_errors(
    fitting: Fitting, healed: ClosedLoop, law: DeadBandLaw, batches: Iterable[Any]
) -> Tensor:
    return torch.cat([law.first_errors(fitting.rollout(healed.sites, x)) for x in batches])


def _last_allowed(costs: Sequence[CleanCost], allowance: Allowance) -> int:
    """Return the step before the first that costs too much.

    Stopping at the first keeps the risk of the whole search that of one test.
    """
    for step, cost in enumerate(costs):
        if not allowance.accepts(cost):
            return max(0, step - 1)
    return len(costs) - 1


def _credit_when_disturbed(
    fitting: Fitting,
    healed: ClosedLoop,
    law: DeadBandLaw,
    held: HeldOut,
    copies: Iterable[Sequence[Any]],
    *edges: Tensor,
) -> Tensor:
    """Return each sample's mean credit over its disturbed copies: undefended, and at each edge."""
    draws = []
    for damaged in copies:
        plain, controlled = (held.right(held.scores(m, damaged)) for m in (fitting.model, healed))
        oddness = law.dead_band(_first_errors(fitting, healed, law, damaged)).cpu()
        at_edges = [controlled.where(oddness > edge, plain) for edge in edges]
        draws.append(torch.stack([plain, *at_edges]).double())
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
    kept = {
        name: value
        for name, value in figures.items()
        if name in ("samples_seen", "interrupted", "unit")
    }
    healed.recipe = replace(healed.recipe, tuning=kept)
    healed.add_to_summary(**NO_COST, trained=0.0, controlled=0.0)


def fit_detector(fitting: Fitting, healed: ClosedLoop, held: HeldOut, count: int) -> None:
    """Fit `detect` on the errors of `count` samples, and calibrate it on the held-out ones."""
    law = healed.law
    assert isinstance(law, DetectingLaw)
    assert held.samples is not None

    def errors(batches: Iterable[Any]) -> Tensor:
        return torch.cat([law.with_errors(fitting.rollout(healed.sites, x))[1] for x in batches])

    some = samples.drawn(fitting.data.samples, count)
    # A law that was trained against a threat has no disturbances to learn damage from.
    disturbs = not fitting.settings.threat
    damaged = errors(samples.to_learn_from(fitting, some, disturb=True)) if disturbs else None
    clean = errors(samples.to_learn_from(fitting, some))
    law.detector.fit(clean, damaged, errors(samples.to_judge(fitting, held.samples)))
