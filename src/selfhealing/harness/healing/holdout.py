"""Choosing an embedding's size on training samples that it wasn't fitted on."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from math import sqrt

import torch
from torch import Tensor

from selfhealing.harness.batches import Batch

_SHARE, _MOST, _MOST_BYTES = 0.2, 2000, 2**27
_SHARES = [0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.88, 0.9, 0.92, 0.94, 0.95, 0.96, 0.97, 0.98, 0.985]
_SHARES += [0.99, 0.993, 0.995, 0.997, 0.998, 0.999, 0.9995, 0.9999, 0.99999, 1.0]
_ONE_SIDED_99 = 2.326


class Holdout:
    """A uniform sample of a stream: a fifth of it, up to 2,000 samples or 128 MiB.

    Each sample draws a key, and the smallest keys stay. So data sorted by class is held out
    evenly, in one pass and in bounded memory.
    """

    def __init__(self) -> None:
        self._held: list[tuple[float, Tensor, Tensor | None]] = []

    def rest(self, stream: Iterable[Batch]) -> Iterator[Tensor]:
        """Yield the inputs that are not held out."""
        for inputs, labels in stream:
            room = max(16, min(_MOST, _MOST_BYTES // inputs[0].nbytes))
            keys = torch.rand(len(inputs))
            for row in (keys < _SHARE).nonzero()[:, 0].tolist():
                label = None if labels is None else labels[row].clone()
                self._held.append((float(keys[row]), inputs[row].clone(), label))
            self._held.sort(key=lambda entry: entry[0])
            released = [entry[1][None] for entry in self._held[room:]]
            del self._held[room:]
            if len(rest := torch.cat([inputs[(keys >= _SHARE).to(inputs.device)], *released])):
                yield rest

    def __len__(self) -> int:
        return len(self._held)

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            part = self._held[start : start + size]
            labels = [label for _, _, label in part if label is not None]
            yield torch.stack([entry[1] for entry in part]), torch.stack(labels) if labels else None


def affordable(lost: Tensor, allowed: float) -> bool:
    """Whether healing costs at most `allowed` in accuracy.

    `lost` is, per held-out sample, 1 where healing spoils it, -1 where it mends it, else 0. The
    one-sided 99% bound on its mean must be within `allowed`. That leaves room for new data, on
    which the model is less sure than on what it was trained on.
    """
    error = float(lost.double().std(correction=0)) / sqrt(len(lost))
    return float(lost.double().mean()) + _ONE_SIDED_99 * error <= allowed


def smallest_share(
    loss: Callable[[float], Tensor], allowed: float, least: float = 0.0
) -> dict[str, float]:
    """Bisect for the least share of the spectrum whose `loss` is affordable."""
    low, high, loss = bisect_left(_SHARES, least), len(_SHARES) - 1, cache(loss)
    while low < high:
        middle = (low + high) // 2
        if affordable(loss(_SHARES[middle]), allowed):
            high = middle
        else:
            low = middle + 1
    return {"share": _SHARES[high], "drop": float(loss(_SHARES[high]).double().mean())}
