"""Corrections: what feedback may do to a picture before the model sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor, nn


class Corrector(nn.Module):
    """Undoes one kind of damage, in each picture on its own.

    `heal` learns for which pictures to apply its change, and how much of it. If it has weights,
    `heal` first trains them on patches, so it must then act locally. Its buffers are saved.
    """

    def fit(self, clean: Tensor) -> None:
        """Take what it needs from a batch of clean pictures. It must keep none of them."""

    def forward(self, pictures: Tensor, errors: Tensor) -> Tensor:
        """Return the corrected pictures.

        They are (batch, channels, height, width), from 0 to 1, and may have any size. `errors` is
        (batch, statistics), and says how far each whole picture lies from clean data.
        """
        raise NotImplementedError


@runtime_checkable
class Correction(Protocol):
    """A plugin that makes a corrector."""

    def corrector(self, channels: int, statistics: int) -> Corrector:
        """Return an unfitted corrector, for pictures and errors of these sizes."""


@dataclass  # older releases of torch.compile lose the fields of a frozen one
class Corrected:
    """What the corrections did to a batch."""

    before: Tensor
    after: Tensor
    """Both are (batch, channels, height, width), from 0 to 1."""
    names: Sequence[str]
    changes: Tensor
    """(batch, names): each correction's root mean square change, which is 0 if it didn't act."""

    def acted(self, row: int) -> str:
        """Name the corrections that changed one picture, in order, each with its change."""
        changes = zip(self.names, self.changes[row].tolist(), strict=True)
        acted = [f"{name} {change:.1%}" for name, change in changes if change > 0]
        return ", ".join(acted) or "left alone"
