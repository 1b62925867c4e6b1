"""Samples of different sizes, such as recordings or photographs that nobody resized."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.tensors import AnyTensors, Tensors, concatenated, parts_of, shapes_of


@dataclass(frozen=True)
class Ragged:
    """Inputs that differ in shape, each as a batch of one.

    Indexing gives one batch, so it changes their sizes. A single input is cut to the smallest.
    Several are padded with zeros to the largest, which keeps their masks and lengths valid.
    """

    items: Sequence[AnyTensors]

    def __getitem__(self, rows: Tensor) -> AnyTensors:
        chosen = [self.items[row] for row in rows.tolist()]
        if not isinstance(chosen[0], Tensors):
            return _cut([parts_of(item)[0] for item in chosen])
        keys = chosen[0].parts
        return Tensors({key: _padded([parts_of(item)[key] for item in chosen]) for key in keys})

    def runs(self, ids: Tensor) -> list[int]:
        """Return the length of each run of samples that have one shape."""
        shapes = (shapes_of(self.items[row]) for row in ids.tolist())
        return [len(list(run)) for _, run in groupby(shapes)]

    def order_by_size(self, ids: Tensor) -> Tensor:
        """Return the order that puts samples of like shapes next to each other."""
        shapes = [shapes_of(self.items[row]) for row in ids.tolist()]
        return torch.tensor(sorted(range(len(ids)), key=shapes.__getitem__), dtype=torch.long)


def gathered(batches: Sequence[AnyTensors]) -> AnyTensors | Ragged:
    """Join batches into one if their samples have one shape, and else keep each sample apart."""
    shapes = {shapes_of(batch) for batch in batches}
    if len(shapes) == 1:
        return concatenated(batches)
    if len({tuple(map(len, shape)) for shape in shapes}) > 1:
        raise InputError("the inputs may differ in size, but not in their number of axes")
    return Ragged([*_single_samples(batches)])


def _single_samples(batches: Sequence[AnyTensors]) -> Iterator[AnyTensors]:
    for batch in batches:
        yield from batch.split(1)


def _cut(samples: list[Tensor]) -> Tensor:
    window = tuple(slice(min(sizes)) for sizes in zip(*(x.shape for x in samples), strict=True))
    return torch.cat([sample[window] for sample in samples])


def _padded(samples: list[Tensor]) -> Tensor:
    shape = [max(sizes) for sizes in zip(*(x.shape[1:] for x in samples), strict=True)]
    batch = samples[0].new_zeros(len(samples), *shape)
    for row, sample in zip(batch, samples, strict=True):
        row[tuple(map(slice, sample.shape[1:]))] = sample[0]
    return batch
