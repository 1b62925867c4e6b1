"""How a training loop finds its checkpoint. Without a caller that asks for one, it has none."""

from contextvars import ContextVar
from typing import Any, Protocol

from torch import nn


class Checkpoint(Protocol):
    def load(self) -> dict[str, Any] | None:
        """Return the state that this same work last saved, if any."""

    def save(self, state: dict[str, Any]) -> None:
        """Keep tensors, numbers and strings, nested in lists and mappings."""


class Checkpoints(Protocol):
    def open(self, model: nn.Module, work: Any, start: Any) -> Checkpoint:
        """Return the checkpoint of `work` on `model`, whose first outputs are `start`.

        `work` is the options and the data.
        """

    def keep(self) -> None:
        """Keep what has been saved even if the call ends well, since its work is unfinished."""


active_checkpoints: ContextVar[Checkpoints | None] = ContextVar("checkpoints", default=None)
