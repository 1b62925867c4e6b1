"""Leaving out the sites that win back too little accuracy on perturbed held-out samples."""

from collections.abc import Sequence
from math import sqrt

import torch
from torch import Tensor, nn

from selfhealing._internal.progress.display import track
from selfhealing.api.cost import NO_COST
from selfhealing.harness.healing.allowance import warn_of_nothing, warn_of_too_few
from selfhealing.harness.healing.clean import CleanFit, warn_if_idle
from selfhealing.harness.healing.dividing import STREAM_SHARE
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.held_out import HeldOut

_PRICE = 0.1
"""A site that stores as many values as the model has weights must gain this much accuracy."""
_SMALL_MODEL = 100_000
"""A smaller model is priced as if it had this many weights, since nobody minds 400 kB."""
_MOST_PERTURBED = 512
"""Enough to see a gain of a few points, which is the least that a site must bring."""
_GRADIENT_BATCH = 32
"""A backward pass keeps every layer's state, so it takes smaller batches."""
_SIZES = [2 ** (step / 2) for step in range(-16, 3)]
"""The perturbations to try, in standard deviations of the inputs: from 1/256 to 2."""


def on_helpful_sites(fit: CleanFit, held: HeldOut) -> Healed:
    """The healed model on the sites that help, or else the smallest that changes nothing."""
    allowance = fit.settings.allowance()
    if not warn_of_too_few(len(held), allowance, STREAM_SHARE):
        if healed := _without_the_others(fit, held):
            warn_if_idle(healed.law, allowance)
            return healed
        warn_of_nothing("no site pays for itself on held-out samples")
    sizes = [_stored(each.projection(1.0)) for each in fit.embeddings.fits]
    return fit.healed(1.0, (sizes.index(min(sizes)),)).noting(share=1.0, **NO_COST)


def _without_the_others(fit: CleanFit, held: HeldOut) -> Healed | None:
    """Try without each site, the largest first. The others' ranks are then chosen afresh."""
    kept = fit.every
    best: Healed | None = fit.smallest_at(kept, held)
    assert best is not None
    perturbed, sizes = _perturbed(held), [_stored(each) for each in best.law.projections]
    right = held.right(held.scores(best, perturbed))
    weights = max(_SMALL_MODEL, sum(each.numel() for each in fit.model.parameters()))
    for index in track(sorted(kept, key=lambda each: -sizes[each]), "Choosing sites"):
        others = tuple(each for each in kept if each != index)
        without = fit.smallest_at(others, held) if others else None
        found = held.right(held.scores(without or fit.model, perturbed))
        saved, gain = _stored(best and best.law) - _stored(without and without.law), right - found
        error = float(gain.float().std()) / sqrt(len(gain))
        if not float(gain.float().mean()) - error > _PRICE * max(0, saved) / weights:
            kept, best, right = others, without, found
    return best


def _perturbed(held: HeldOut) -> Sequence[Tensor]:
    """No threat is known, so the step is the least that spoils half of the right answers."""
    inputs, size = torch.cat(held.inputs)[:_MOST_PERTURBED], len(held.inputs[0])
    pairs = zip(
        *(each.split(min(size, _GRADIENT_BATCH)) for each in (inputs, held.labels)), strict=False
    )
    spread = inputs.std(0)
    step = torch.cat([_uphill(held, x, y[: len(x)].to(x.device)) for x, y in pairs])
    step *= spread.maximum(spread.median())  # a value that never varies may still be perturbed
    half, low, high = held.before[: len(inputs)].sum() / 2, 0, len(_SIZES) - 1
    while low < high:
        middle = (low + high) // 2
        moved = inputs.add(step, alpha=_SIZES[middle]).split(size)
        spoils = held.right(held.scores(held.model, moved)).sum() <= half
        low, high = (low, middle) if spoils else (middle + 1, high)
    return list(inputs.add(step, alpha=_SIZES[high]).split(size))


def _uphill(held: HeldOut, inputs: Tensor, labels: Tensor) -> Tensor:
    """The gradient's signs, and random ones wherever the model gives no gradient."""
    signs, scores = torch.randn(inputs.shape).sign().to(inputs), held.scorer(held.model, inputs)
    with torch.enable_grad():
        try:
            moving = inputs.clone().requires_grad_()
            loss = held.criterion.training_loss(scores(moving), labels).mean()
            (gradient,) = torch.autograd.grad(loss, moving)
        except RuntimeError:
            return signs
    return gradient.sign().where(gradient.abs() > 0, signs)


def _stored(module: nn.Module | None) -> int:
    return sum(each.numel() for each in module.state_dict().values()) if module else 0
