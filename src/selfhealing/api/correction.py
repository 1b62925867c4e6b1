"""Corrections: what feedback may do to a picture before the model sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, runtime_checkable

from torch import Tensor, nn


class Corrector(nn.Module):
    """Undoes one kind of damage, in each picture on its own.

    If it has weights, `heal` trains them on patches and then through the model, so it must act
    locally. If it has none, `heal` learns how much of its change to apply. Its buffers are saved.
    """

    restores_pixels: ClassVar[bool] = True
    """Without it, its weights aren't trained on patches, but only by the model's states."""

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
