"""Disturbed pictures beside their clean ones, from which the corrections learn."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing._internal.torch.memory import releasing_memory
from selfhealing.api.control import Site, input_grid
from selfhealing.api.method import Fitting
from selfhealing.plugins.feedback import samples
from selfhealing.plugins.feedback.corrections.chain import Chain, Correctors

_BATCH = 8
"""Pictures are disturbed up to this many at a time."""
_CLEAN_SHARE = 0.12
"""This share stays clean, so that the corrections also learn to leave a picture alone."""
_LEAST_CHANGE = 0.012
"""A smaller root mean square change is taken to do nothing."""
_COARSE, _COARSE_WEIGHT, _MEAN_WEIGHT = 8, 0.2, 0.1
"""Errors coarser than this many pixels count for less, and that of the mean for less still. They
seldom mislead a model, and can't be told from the scene."""


@dataclass
class Examples:
    """A batch of pictures. They are bytes, whose rounding also limits a real deconvolution."""

    damaged: Tensor
    clean: Tensor
    errors: Tensor
    """Those of the whole damaged pictures."""

    def __len__(self) -> int:
        return len(self.errors)

    def of(self, rows: Tensor | slice) -> "Examples":
        return Examples(self.damaged[rows], self.clean[rows], self.errors[rows])

    def as_floats(self) -> tuple[Tensor, Tensor]:
        return self.damaged.to(self.errors) / 255, self.clean.to(self.errors) / 255


def pictures_in(fitting: Fitting, site: Site, correctors: Correctors, inputs: Any) -> Tensor:
    """Return the pictures in a batch of the model's inputs, from 0 to 1."""
    seen: list[Tensor] = []

    def keep(_index: int, state: Tensor) -> None:
        seen.append(correctors.pictures(state.to(correctors.limits), input_grid(site)))

    show_inputs = fitting.rollout([site], inputs).show_inputs
    assert show_inputs is not None
    show_inputs(keep)
    return seen[0].contiguous()


@dataclass(frozen=True)
class Source:
    """Makes examples from the data, for the chain at the input `site`."""

    fitting: Fitting
    site: Site
    chain: Chain
    measure: Callable[[Tensor], Tensor]

    def pictures(self, inputs: Any) -> Tensor:
        return pictures_in(self.fitting, self.site, self.chain, inputs)

    def examples(self, inputs: Any) -> Examples:
        inputs = samples.varied(self.fitting, [self.site], inputs)
        clean = _as_bytes(self.pictures(inputs))
        damaged = _as_bytes(self.pictures(samples.disturbed(self.fitting, inputs)))
        stays_clean = torch.rand(len(clean)) < _CLEAN_SHARE
        damaged[stays_clean] = clean[stays_clean]
        return Examples(damaged, clean, self.measure(damaged.to(self.chain.limits) / 255))

    def stream(self) -> Iterator[Examples]:
        """Yield examples without end."""
        data, size = self.fitting.data.samples, min(_BATCH, samples.pass_size(self.fitting))
        while True:
            shuffled = samples.drawn(data, len(data))
            batches = samples.to_learn_from(self.fitting, shuffled, size=size)
            yield from map(self.examples, releasing_memory(batches))

    def corrected(self, batch: Examples, indices: Iterable[int]) -> Examples:
        """Return `batch` after these corrections, each as its policy says."""
        pictures, errors = batch.damaged.to(batch.errors) / 255, batch.errors
        for index in indices:
            pictures, errors = self.chain.by_policy(index, pictures, errors, self.measure)
        return Examples(_as_bytes(pictures), batch.clean, errors)


def is_changed(before: Tensor, after: Tensor) -> Tensor:
    """Return which pictures differ by enough to be worth a pass of the model."""
    return (after - before).square().mean((1, 2, 3)).sqrt() > _LEAST_CHANGE


def _as_bytes(pictures: Tensor) -> Tensor:
    return (255 * pictures.clamp(0, 1)).round().to(torch.uint8)


def weighted(differences: Tensor) -> Tensor:
    """Return a linear map of `differences`, as (batch, values), whose square is the loss."""
    differences = differences - (1 - _MEAN_WEIGHT) * differences.mean((2, 3), keepdim=True)
    cells = functional.avg_pool2d(differences, _COARSE, ceil_mode=True)
    coarse = functional.interpolate(cells, differences.shape[2:], mode="bilinear")
    return differences.sub(coarse, alpha=1 - _COARSE_WEIGHT**0.5).flatten(1)


def root(mean_square: Tensor) -> Tensor:
    """Return a loss in which the worst pictures don't outweigh all others, smooth at 0."""
    return (mean_square + 1e-4).sqrt()


def pixel_distance(corrected: Tensor, clean: Tensor) -> Tensor:
    return root(weighted(corrected - clean).square().mean(1))
