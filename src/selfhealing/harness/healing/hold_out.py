"""Dividing the user's data into samples to fit on and samples to hold out.

Gathered data is divided by `divide`, and a stream by `StreamSample`. Both draw uniformly, keep the
copies of a sample on one side, and hold out further samples of rare classes.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from math import ceil, inf
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from selfhealing._internal.models.classes import are_rare, rare_class_members
from selfhealing._internal.tables.copies import as_few_columns, originals
from selfhealing._internal.torch.batches import AnyBatch, batch_size_for, joined
from selfhealing.api.allowance import MOST_HELD, STREAM_SHARE
from selfhealing.api.cost import Allowance
from selfhealing.api.data import Listed, Samples
from selfhealing.api.tensors import AnyTensors, parts_of

_MOST_BYTES, _LEAST_ROOM = 2**27, 256
"""Large inputs are held up to 128 MiB, but never too few for the default `max_drop`."""
_ROOM_FOR_SPOILED = 20
"""Enough is held out for `max_drop` to come to this many samples, if a third of the data does.
The bound is then within about half as much again as the loss that was seen."""
_SORTED_AT_ONCE = 256
"""Among this many held-out samples, those of one size are put together, to share their passes."""
_PER_RARE_CLASS = 100
"""A rare class is topped up to this many held-out samples, which show a loss of five points."""


@dataclass(frozen=True)
class Division:
    fitting: Samples
    held: Samples
    """A uniform sample in nearly random order, in which no sample is a copy of another."""
    rare: Samples
    """Further held-out samples of rare classes."""


def divide(samples: Samples, allowance: Allowance, share: float, most: int) -> Division:
    """Hold out `share` of the samples, up to `most`, or more if `allowance` needs that."""
    first_copy = _first_copies(samples)
    distinct = first_copy.unique()
    distinct = distinct[torch.randperm(len(distinct))]
    count = _held_count(len(distinct), allowance, share, most)
    held, others = distinct[:count], distinct[count:]
    rare = _of_rare_classes(samples.labels[samples.ids], held, others)
    fitting = ~torch.isin(first_copy, torch.cat([held, rare]))
    held = torch.cat([samples.by_size(rows) for rows in held.split(_SORTED_AT_ONCE)])
    return Division(samples.part(fitting.nonzero()[:, 0]), samples.part(held), samples.part(rare))


def _held_count(total: int, allowance: Allowance, share: float, most: int) -> int:
    for_a_tight_bound = _ROOM_FOR_SPOILED / allowance.max_drop if allowance.max_drop else inf
    wanted = max(share * total, min(total / 3, for_a_tight_bound))
    # The fewest that can show the allowance leave no room for even one spoiled sample.
    needed = min(total // 2, 1.25 * allowance.fewest_samples)
    return ceil(max(min(most, wanted), needed))


def _first_copies(samples: Samples) -> Tensor:
    """Return, for each sample, the position of the first that it is a copy of, or its own."""
    example = samples.take(slice(1))[0]
    if isinstance(example, Tensor) and not samples.is_ragged:
        parts = (
            pd.DataFrame(as_few_columns(inputs.flatten(1).cpu().double().numpy()))
            for inputs, _ in samples.batches(8 * batch_size_for(example))
        )
        return torch.from_numpy(originals(pd.concat(parts, ignore_index=True))).long()
    first: dict[bytes, int] = {}
    contents = (
        content for inputs, _ in samples.batches(MOST_HELD) for content in _contents(inputs)
    )
    hashes = (blake2b(content, digest_size=16).digest() for content in contents)
    return torch.tensor([first.setdefault(key, row) for row, key in enumerate(hashes)])


def _contents(inputs: Any) -> list[Any]:
    """Return the bytes of each sample of a batch."""
    if not isinstance(inputs, AnyTensors):
        return [repr(item).encode() for item in inputs]
    parts = (part.reshape(len(part), -1).cpu().contiguous() for part in parts_of(inputs).values())
    return list(torch.cat([part.view(torch.uint8) for part in parts], 1).numpy())


def _of_rare_classes(labels: Tensor, held: Tensor, others: Tensor) -> Tensor:
    """Choose rows of `others` that top up each rare class, with at most half of the class."""
    members = rare_class_members(labels)
    in_held, in_others = members[held].sum(0), members[others]
    wanted = ((in_held + in_others.sum(0)) // 2).clamp(max=_PER_RARE_CLASS) - in_held
    chosen = (in_others & (in_others.cumsum(0, dtype=torch.int32) <= wanted)).any(1)
    return others[chosen][:MOST_HELD]


class StreamSample:
    """A uniform sample of a stream's distinct inputs: a fifth, up to 2,000 samples or 128 MiB.

    Each input's hash is its key, and the smallest keys stay. So data sorted by class is held out
    evenly and copies stay on one side, in one pass and in bounded memory. The samples lie in the
    slots of one batch, since a tensor for each would fragment the heap.
    """

    def __init__(self) -> None:
        self._salt = int(torch.randint(2**62, ())).to_bytes(8, "little")
        self._slots: AnyBatch
        self._keys = torch.zeros(0, dtype=torch.float64)
        """Each slot's key, which is infinite while the slot is free."""
        self._class_sizes = Counter[int]()
        self._reserve: dict[int, dict[float, AnyBatch]] = {}
        """Further samples of each class by their keys, in case the class turns out to be rare."""

    def rest(self, stream: Iterable[AnyBatch]) -> Iterator[AnyBatch]:
        """Yield the samples that are not held out. Copies of those that are held are left out."""
        largest = 1
        for batch in stream:
            largest = max(largest, len(batch[0]))
            room, keys = _room_for(batch[0]), self.keys_of(batch[0])
            drawn = keys < STREAM_SHARE
            passed = ~drawn & ~self._put_in_reserve(batch, keys, room)
            parts = [_rows(*batch, passed.nonzero()[:, 0])]
            is_repeat = torch.tensor(pd.Index(keys.numpy()).duplicated())
            new = drawn & ~is_repeat & ~torch.isin(keys, self._keys)
            if new.any():
                self._put(_rows(*batch, new.nonzero()[:, 0]), keys[new], room)
                parts.append(_rows(*self._slots, released := self._by_key()[room:]))
                self._keys[released] = inf
            if len((rest := _together(parts))[0]):
                yield rest
        sizes = torch.tensor(list(self._class_sizes.values()))
        for label, rare in zip(self._class_sizes, are_rare(sizes).tolist(), strict=True):
            if not rare and (samples := self._reserve.pop(label, None)):
                yield from _batched(list(samples.values()), largest)

    def _put_in_reserve(self, batch: AnyBatch, keys: Tensor, room: int) -> Tensor:
        """Keep the first samples of each class, up to half of it. Return which rows those are."""
        reserved, labels = torch.zeros(len(keys), dtype=torch.bool), batch[1]
        if labels is None or labels.ndim > 1 or labels.is_floating_point():
            return reserved
        self._class_sizes.update(classes := labels.tolist())
        free = room - sum(map(len, self._reserve.values()))
        for row in ((keys >= STREAM_SHARE) & (keys < 0.5)).nonzero()[:, 0].tolist():
            kept, key = self._reserve.setdefault(classes[row], {}), float(keys[row])
            if key not in kept and len(kept) < _PER_RARE_CLASS and free > 0:
                kept[key], free = _rows(*batch, torch.tensor([row])), free - 1
            reserved[row] = key in kept
        return reserved

    def keys_of(self, inputs: Any) -> Tensor:
        """Return a number from 0 to 1 for each input, which depends on its content and the seed."""
        contents = _contents(inputs)
        hashes = (blake2b(content, digest_size=6, salt=self._salt).digest() for content in contents)
        keys = [int.from_bytes(value, "little") / 2**48 for value in hashes]
        return torch.tensor(keys, dtype=torch.float64)

    def __len__(self) -> int:
        """Return the size of the uniform sample."""
        return int(self._keys.isfinite().sum())

    def batches(self, size: int) -> list[AnyBatch]:
        """Return the uniform sample, followed by the further samples of rare classes."""
        rare = [sample for samples in self._reserve.values() for sample in samples.values()]
        uniform = [_rows(*self._slots, rows) for rows in self._by_key().split(size)]
        return uniform + _batched(rare, size)

    def _by_key(self) -> Tensor:
        return self._keys.argsort(stable=True)[: len(self)]

    def _put(self, batch: AnyBatch, keys: Tensor, room: int) -> None:
        if (needed := len(self) + len(keys)) > (had := len(self._keys)):
            more = min(2 * needed, room + 2 * len(keys)) - had
            filler = _rows(*batch, torch.zeros(more, dtype=torch.long))
            self._slots = _together([self._slots, filler]) if had else filler
            self._keys = torch.cat([self._keys, keys.new_full([more], inf)])
        free = self._keys.isinf().nonzero()[: len(keys), 0]
        self._keys[free] = keys
        for slots, values in zip(self._slots, batch, strict=True):
            if slots is not None and values is not None:
                for row, slot in enumerate(free.tolist()):
                    slots[slot] = values[row]


def _room_for(inputs: Any) -> int:
    """Return how many inputs like these are held out at most."""
    if not isinstance(inputs, Tensor):
        return MOST_HELD
    return max(_LEAST_ROOM, min(MOST_HELD, _MOST_BYTES // inputs[0].nbytes))


def _rows(inputs: Any, labels: Tensor | None, rows: Tensor) -> AnyBatch:
    chosen = inputs[rows] if isinstance(inputs, Tensor) else Listed(inputs)[rows]
    return chosen, None if labels is None else labels[rows]


def _batched(samples: Sequence[AnyBatch], size: int) -> list[AnyBatch]:
    return [_together(samples[start : start + size]) for start in range(0, len(samples), size)]


def _together(batches: Sequence[AnyBatch]) -> AnyBatch:
    inputs, labels = zip(*batches, strict=True)
    return joined(inputs), None if labels[0] is None else joined(labels)
