"""Putting what the model returns for mended texts in the shape that the caller expects.

A mended text has other tokens than the caller's, and the caller goes on to use their own attention
mask. So each of their positions gets the state of a token of the same word. The inner positions are
then shifted alike, until the mean over their mask is the mean over the mended text. Pooling by that
mean, by the first token or by the last thus gives what it gives on the mended text.
"""

import copy
from bisect import bisect_right
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.language.sentences import mean_over_tokens


@dataclass(frozen=True)
class Alignment:
    """How the positions of some mended texts go with those of the texts as they were given."""

    given_mask: Tensor
    mended_mask: Tensor
    sources: Tensor
    """For each given position, the mended one that stands for it."""

    @classmethod
    def of(
        cls, given_mask: Tensor, mended_mask: Tensor, origins: Sequence[Sequence[int]]
    ) -> "Alignment":
        """`origins` has, for each real token of each mended text, its given position."""
        sources = []
        for mask, places in zip(mended_mask.tolist(), origins, strict=True):
            positions = range(given_mask.shape[1])
            tokens = [max(0, bisect_right(places, position) - 1) for position in positions]
            tokens[: places[0] + 1] = [0] * (places[0] + 1)  # a first word may have become two
            sources.append([mask.index(max(mask)) + token for token in tokens])
        return cls(given_mask.bool(), mended_mask, mended_mask.new_tensor(sources))

    def aligned(self, tensor: Tensor) -> Tensor:
        """Return token states or attention weights at the given positions, and the rest as is."""
        count, width = self.mended_mask.shape
        rows, sources = torch.arange(count, device=tensor.device)[:, None], self.sources
        if tensor.ndim == 4 and (len(tensor), *tensor.shape[2:]) == (count, width, width):
            return tensor[rows[..., None], :, sources[..., None], sources[:, None]].movedim(3, 1)
        if tensor.ndim != 3 or tensor.shape[:2] != (count, width):
            return tensor
        states, real = tensor[rows, sources], self.given_mask
        rank, length = real.cumsum(1), real.sum(1, keepdim=True)
        inner = real & ((rank > 1) & (rank < length) | (length <= 2))
        missing = mean_over_tokens(tensor, self.mended_mask) - mean_over_tokens(states, real)
        shift = missing * length / inner.sum(1, keepdim=True)
        return states + (inner[..., None] * shift[:, None]).to(states.dtype)


def merged(plain: Any, mended: Any, rows: Tensor, alignment: Alignment) -> Any:
    """Return the `plain` output with the `mended` one in these `rows`.

    `plain` is None if those are all the rows. A single number, such as a loss, is the mended one.
    """
    if isinstance(mended, Tensor):
        mended = alignment.aligned(mended)
        if plain is None or not mended.ndim:
            return mended
        has_rows = len(mended) == len(rows) and mended.shape[1:] == plain.shape[1:]
        return plain.index_copy(0, rows, mended) if has_rows else plain
    if isinstance(mended, Mapping):
        output: Any = copy.copy(mended) if isinstance(mended, MutableMapping) else dict(mended)
        for name, part in mended.items():
            output[name] = merged(None if plain is None else plain[name], part, rows, alignment)
        return output
    if isinstance(mended, tuple | list):
        pairs = zip(plain or [None] * len(mended), mended, strict=True)
        parts = [merged(*pair, rows, alignment) for pair in pairs]
        return getattr(mended, "_make", type(mended))(parts)
    return mended if plain is None else plain
