"""`verify`: the error that the theory predicts at each site, beside the one that is measured."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.progress.display import track
from selfhealing._internal.torch.batches import batch_size_for
from selfhealing._internal.torch.state import in_eval_mode, seeded
from selfhealing.api.control import AffineProjection, DetectingLaw, ScalarGains
from selfhealing.api.errors import InputError
from selfhealing.api.tensors import concatenated, parts_of, shapes_of, with_parts
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.inputs.batches import any_batches
from selfhealing.plugins.embeddings.pca import PCA
from selfhealing.theory.own_model.probes import Projection, sums, uncontrolled
from selfhealing.theory.own_model.result import Verification

_NOISE = 0.1
_MOST_FITTED = 1024
"""Further samples, to which a subspace is fitted for a controller that has none."""
_VARIANCE = 0.99
_STATES_HELD = 8
"""A batch's states are held this many times over."""


def verify(
    healed: Healed,
    data: Any,
    perturbed: Any = None,
    *,
    noise: float | None = None,
    samples: int = 64,
    seed: int = 0,
) -> Verification:
    """Compare the error at each site with what the dissertation's error theorems predict.

    A controller without a subspace, such as feedback, is read as if it had one. That is fitted to
    99% of the variance of up to 1,024 samples after the first `samples`, and the gains are
    measured. Each sample costs six passes, and one more for each site.

    Args:
        healed: What `heal` returned, for a model of tensors.
        data: Clean inputs, in any form that `heal` takes. Labels aren't needed.
        perturbed: The same inputs after a perturbation, such as `result.adversarial`, or a
            function that perturbs a batch. The default adds Gaussian noise.
        noise: The noise's standard deviation, as a share of each input value's. The default is 0.1.
        samples: The most samples to measure on, from the start of `data`.
        seed: Of the noise.
    """
    _check(healed, perturbed, noise, samples)
    projections = _own_projections(healed)
    with torch.no_grad(), seeded(seed), in_eval_mode(healed.model):
        inputs = _first(data, healed, samples + (0 if projections else _MOST_FITTED))
        count = min(samples, len(inputs) if projections else len(inputs) // 2)
        if count < 2:
            raise InputError("verify needs four samples or more")
        clean, size = inputs[:count], max(2, batch_size_for(inputs[:1]) // _STATES_HELD)
        moved = _perturbed(clean, perturbed, noise or _NOISE, healed)
        gains = healed.law.site_gains() if isinstance(healed.law, ScalarGains) else None
        subspaces = projections or _fitted_projections(healed, inputs[count:].split(size))
        pairs = [*zip(clean.split(size), moved.split(size), strict=True)]
        total = reduce(add, (sums(healed, subspaces, *pair) for pair in track(pairs, "Measuring")))
    if total.isna().any(axis=None):
        raise InputError("the model's states hold NaN on these inputs")
    if not total["uncontrolled"].iloc[0]:
        raise InputError(f"the perturbation changes nothing at the site {healed.sites[0].name!r}")
    total.index = [site.name for site in healed.sites]
    return Verification.of(total / count, gains if projections else None, count, not projections)


def _check(healed: Any, perturbed: Any, noise: float | None, samples: int) -> None:
    if not isinstance(healed, Healed):
        raise InputError(f"verify takes what heal returned, not {type(healed).__name__}")
    if healed.sites[0].tokens:
        raise InputError(
            "verify compares states value by value, and a changed text has other tokens"
        )
    if healed.outer is not None:
        raise InputError(
            "the theorems are about control at sites, and this model answers by a vote"
        )
    if noise is not None and perturbed is not None:
        raise InputError("give either perturbed or noise, not both")
    if noise is not None and not (isinstance(noise, int | float) and 0 < noise < torch.inf):
        raise InputError(f"noise must be a number above 0, not {noise!r}")
    if not isinstance(samples, int) or samples < 2:
        raise InputError(f"samples must be a whole number from 2, not {samples!r}")


def _first(data: Any, healed: Healed, most: int) -> Any:
    batches = []
    for inputs, _ in any_batches(data, healed.model, min(most, 128)):
        batches.append(inputs)
        if shapes_of(inputs) != shapes_of(batches[0]):
            raise InputError("verify needs samples of one size")
        if sum(map(len, batches)) >= most:
            break
    return concatenated(batches)[:most]


def _perturbed(clean: Any, given: Any, noise: float, healed: Healed) -> Any:
    if given is None:
        floats = {key: x for key, x in parts_of(clean).items() if x.is_floating_point()}
        noisy = {key: x + noise * x.std(0) * torch.randn_like(x) for key, x in floats.items()}
        return with_parts(clean, noisy)
    moved = _first(given(clean.clone()) if callable(given) else given, healed, len(clean))
    if len(moved) != len(clean) or shapes_of(moved) != shapes_of(clean):
        raise InputError(f"perturbed must have the shape of the data's first {len(clean)} samples")
    return moved


def _own_projections(healed: Healed) -> list[Projection]:
    """Return the controller's embeddings, if it projects on any."""
    own = list(healed.law.projections)[: len(healed.sites)]
    is_learned = any(isinstance(projection, AffineProjection) for projection in own)
    return [] if is_learned or isinstance(healed.law, DetectingLaw) else list(own)


def _fitted_projections(healed: Healed, batches: Sequence[Tensor]) -> list[Projection]:
    fits = [PCA().start(site) for site in healed.sites]
    for batch in batches:
        for fit, state in zip(fits, uncontrolled(healed, batch), strict=True):
            fit.update(state)
    return [fit.projection(_VARIANCE) for fit in fits]
