"""The steps of healing that are particular to feedback: its sites, its strength and `detect`.

Feedback acts at the input and after the first ten normalisations, or layers if there are fewer than
three. It keeps a uniform sample of at most 50,000 inputs or 1 GiB. If the result wins nothing back
on disturbed held-out samples, `heal` warns you and returns a controller that does nothing. With a
few hundred held-out samples the default allowance is hard to prove, so give more data or a larger
`max_drop`.

With `shifted`, part of each batch has clean inputs made to resemble them in their channels' means
and spectra. In the second half of training another part has the shifted inputs themselves, with the
healed model's own answers made surer. `max_drop` still holds on clean inputs.

`detect` reads the errors at every site. It is calibrated on a further tenth of the clean data (up
to 2,000 samples) that nothing was fitted on, so on clean inputs like those it is at most 0.05 for
about 5% of them.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing.api.control import DetectingLaw, Site
from selfhealing.api.data import Samples
from selfhealing.api.layout import apparent_channels
from selfhealing.api.threat import Bounds
from selfhealing.harness.healing.allowance import HeldOut, likely_most, taken_back
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import FittingData, Healer
from selfhealing.harness.healing.holdout import warn_of_nothing
from selfhealing.harness.healing.rollout import INPUT
from selfhealing.harness.healing.settings import HealSettings
from selfhealing.harness.healing.sites import find_sites, layer_sites, normalisation_sites
from selfhealing.harness.inputs.batches import batch_size_for, batches

ALLOWANCE = 0.01
"""The clean accuracy that feedback may cost, unless `max_drop` is given."""
_MOST_SITES = 10
"""Damage shows early, and each site adds about 2% to a pass."""
_FEWEST_NORMALISATIONS = 3
_MOST_DRAWS = 10
_MOST_TRIED, _DETECTOR_SHARE = 500, 0.1
"""Samples on which the gain is measured, and for the detector as a share of the training's."""


def feedback_sites(model: nn.Module, example: Tensor, names: Sequence[str] | None) -> list[Site]:
    """The named sites, or else the input and the first normalisations, or the first layers."""
    sites = find_sites(model, example, [INPUT] if names is None else names)
    if names is None:
        inner = normalisation_sites(model, example)
        inner = inner if len(inner) >= _FEWEST_NORMALISATIONS else layer_sites(model, example)
        sites += inner[:_MOST_SITES]
    if sites[0].name == INPUT and apparent_channels(example) == "last":
        sites[0] = Site(INPUT, tuple(example.shape[1:3]), example.shape[3], feature_axis=3)
    return sites


def observed_bounds(samples: Samples, default: Bounds) -> Bounds:
    """`default` if the data fills a good part of it, or else the range of each column or of all."""
    size = batch_size_for(samples.take(slice(1))[0])
    extremes = torch.cat([torch.stack(x.aminmax(dim=0)) for x, _ in samples.batches(size)])
    low, high = extremes.aminmax(dim=0) if extremes.ndim == 2 else extremes.aminmax()
    usual = default and default[0] <= low.min() and default[1] / 2 <= high.max() <= default[1]
    return default if usual else (low.tolist(), high.tolist())


def at_best_strength(
    healer: Healer, healed: Healed, data: FittingData, held: HeldOut, settings: HealSettings
) -> Healed:
    """Train under disturbances, and keep as much of that as clean accuracy allows."""
    start = copy.deepcopy(healed.law.state_dict())
    healed.noting(**healer.train(healed, data, held, settings))
    healed.noting(**taken_back(healed, start, held, settings.allowance(ALLOWANCE), warn=False))
    before, after = _right_when_disturbed(healed, held, settings.trainer)
    if data.shifted is None and likely_most(before - after) >= 0:
        healed.law.load_state_dict(start)
        healed.noting(drop=0.0, trained=0.0)
        after = before
        warn_of_nothing(
            "feedback wins back no accuracy on disturbed held-out samples",
            "give more data, a larger max_drop, or disturbances that suit it",
        )
    means = (float(each.double().mean()) for each in (before, after))
    return healed.noting(**dict(zip(("disturbed_before", "disturbed_after"), means, strict=True)))


def _right_when_disturbed(healed: Healed, held: HeldOut, trainer: Any) -> Tensor:
    """Per sample, the share of disturbed copies that the model gets right, and the healed one.

    Few samples are disturbed many times each, or a real gain would be lost in the draws' noise.
    """
    clean, draws = torch.cat(held.inputs)[:_MOST_TRIED], []
    for _ in range(min(_MOST_DRAWS, (_MOST_TRIED // len(clean)) ** 2)):
        parts = clean.split(len(held.inputs[0]))
        damaged = [trainer.disturbed(each, healed.recipe.bounds) for each in parts]
        both = [held.right(held.scores(each, damaged)) for each in (held.model, healed)]
        draws.append(torch.stack(both).double())
    return torch.stack(draws).mean(0)


def fit_detector(healer: Healer, healed: Healed, data: FittingData, trainer: Any) -> None:
    law, bounds = healed.law, healed.recipe.bounds
    assert isinstance(law, DetectingLaw)
    assert data.reserved is not None

    def errors(samples: Samples, change: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        stream = batches(samples, healed.model, batch_size_for(data.example))
        rollouts = (healer.rollout(healed.model, healed.sites, change(x)) for x, _ in stream)
        return torch.cat([law.with_errors(each)[1] for each in rollouts])

    count = max(256, int(_DETECTOR_SHARE * healed.recipe.tuning.get("samples_seen", 0)))
    some = data.samples.part(torch.randperm(len(data.samples))[:count])
    disturbs = hasattr(trainer, "disturbed")
    disturbed = errors(some, lambda x: trainer.disturbed(x, bounds)) if disturbs else None
    law.detector.fit(errors(some), disturbed, errors(data.reserved))
