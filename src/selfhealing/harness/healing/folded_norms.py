"""A plain model with its batch normalisations folded in, as a control that changes nothing."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing.api.control import Affine, Law, Site
from selfhealing.api.errors import InputError
from selfhealing.harness.healing.folding import Folds

_MOST_FEATURES = 256
"""Beside a wider layer's own work, its normalisation costs little."""


class _Unchanged(Law):
    def __init__(self, means: Sequence[Tensor]) -> None:
        super().__init__([])
        self._maps = [
            Affine(torch.ones_like(mean).diag(), torch.zeros_like(mean)) for mean in means
        ]

    def steer(self, index: int, state: Tensor) -> Tensor:
        return state

    def affine(self, index: int) -> Affine:
        return self._maps[index]


def with_folded_norms(model: nn.Module, shape: Sequence[int]) -> Callable[[Tensor], Any] | None:
    """Return a faster way to call a model in eval mode on inputs of this shape, if there is one."""
    means = {
        name: norm.running_mean
        for name, norm in model.named_modules()
        if isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None
        if norm.num_features <= _MOST_FEATURES
    }
    sites = [Site(name, (), len(mean), feature_axis=1) for name, mean in means.items()]
    places = Folds.find(model, sites, _Unchanged([*means.values()]), shape).places
    if not places:
        return None
    sites = [sites[index] for index in places]
    law, folds = (
        _Unchanged([means[site.name] for site in sites]),
        Folds(dict(enumerate(places.values()))),
    )

    def run(inputs: Tensor) -> Any:
        with suppress(InputError):  # the pass took another path from a layer to its normalisation
            return folds.run(model, sites, law, [inputs.clone()], {})
        return model(inputs)

    return run
