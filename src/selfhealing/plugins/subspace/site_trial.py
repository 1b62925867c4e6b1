"""Leaving out the sites that win back too little accuracy on perturbed held-out samples."""

from bisect import bisect_left
from collections.abc import Sequence
from math import sqrt

import torch
from torch import Tensor, nn

from selfhealing._internal.progress.display import track
from selfhealing.api.allowance import STREAM_SHARE, warn_if_idle, warn_of_nothing, warn_of_too_few
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.cost import NO_COST, Allowance
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Embeddings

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


def on_helpful_sites(embeddings: Embeddings, held: HeldOut, allowance: Allowance) -> ClosedLoop:
    """Close the loop at the sites that help, or else at the smallest, with no effect."""
    if not warn_of_too_few(len(held), allowance, STREAM_SHARE):
        if healed := _without_unhelpful_sites(embeddings, held):
            warn_if_idle(healed.law, allowance)
            return healed
        warn_of_nothing("no site pays for itself on held-out samples")
    sizes = [_stored_values(projection) for projection in embeddings.projections(1.0)]
    smallest = sizes.index(min(sizes))
    return embeddings.close_loop(1.0, (smallest,)).add_to_summary(share=1.0, **NO_COST)


def _without_unhelpful_sites(embeddings: Embeddings, held: HeldOut) -> ClosedLoop | None:
    """Try without each site, the largest first. The others' ranks are then chosen afresh."""
    kept = embeddings.every_site
    at_every_site = embeddings.smallest_at(kept, held)
    best: ClosedLoop | None = at_every_site
    perturbed = _perturbed(held)
    right = held.right(held.scores(at_every_site, perturbed))
    sizes = [_stored_values(projection) for projection in at_every_site.law.projections]
    weights = max(_SMALL_MODEL, sum(weight.numel() for weight in held.model.parameters()))
    for site in track(sorted(kept, key=lambda index: -sizes[index]), "Choosing sites"):
        others = tuple(index for index in kept if index != site)
        without = embeddings.smallest_at(others, held) if others else None
        right_without = held.right(held.scores(without or held.model, perturbed))
        gains = (right - right_without).float()
        least_gain = float(gains.mean()) - float(gains.std()) / sqrt(len(gains))
        saved = _stored_values(best and best.law) - _stored_values(without and without.law)
        pays = least_gain > _PRICE * max(0, saved) / weights
        if not pays:
            kept, best, right = others, without, right_without
    return best


def _perturbed(held: HeldOut) -> Sequence[Tensor]:
    """Return batches of held-out inputs, each moved by one step along its gradient's signs.

    No threat is known, so the step is the least that spoils half of the right answers.
    """
    inputs, size = torch.cat(held.inputs)[:_MOST_PERTURBED], len(held.inputs[0])
    labels, part = held.labels[: len(inputs)].to(inputs.device), min(size, _GRADIENT_BATCH)
    pairs = zip(inputs.split(part), labels.split(part), strict=True)
    step, spread = torch.cat([_gradient_signs(held, x, y) for x, y in pairs]), inputs.std(0)
    step *= spread.maximum(spread.median())  # a value that never varies may still be perturbed

    def moved(length: float) -> Sequence[Tensor]:
        return list(inputs.add(step, alpha=length).split(size))

    def spoils_half(length: float) -> bool:
        right = held.right(held.scores(held.model, moved(length)))
        return bool(right.sum() <= held.before[: len(inputs)].sum() / 2)

    return moved(_SIZES[bisect_left(_SIZES, True, hi=len(_SIZES) - 1, key=spoils_half)])


def _gradient_signs(held: HeldOut, inputs: Tensor, labels: Tensor) -> Tensor:
    """Return the gradient's signs, and random ones wherever the model gives no gradient."""
    random_signs = torch.randn(inputs.shape).sign().to(inputs)
    scorer = held.scorer(held.model, inputs)
    with torch.enable_grad():
        try:
            moving = inputs.clone().requires_grad_()
            loss = held.task.training_loss(scorer(moving), labels).mean()
            (gradient,) = torch.autograd.grad(loss, moving)
        except RuntimeError:
            return random_signs
    return gradient.sign().where(gradient.abs() > 0, random_signs)


def _stored_values(module: nn.Module | None) -> int:
    return sum(tensor.numel() for tensor in module.state_dict().values()) if module else 0
