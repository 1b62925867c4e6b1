"""How a training loop finds its checkpoint. Without a caller that asks for one, it has none."""

from contextvars import ContextVar
from typing import Any, Protocol

from torch import nn


class Checkpoint(Protocol):
    def load(self) -> dict[str, Any] | None:
        """The state that this same work last saved, if any."""

    def save(self, state: dict[str, Any]) -> None:
        """Keep tensors, numbers and strings, nested in lists and mappings."""


class Checkpoints(Protocol):
    def open(self, model: nn.Module, work: Any, start: Any) -> Checkpoint:
        """The checkpoint of `work` (options and data) on `model`, whose outputs are `start`."""


active_checkpoints: ContextVar[Checkpoints | None] = ContextVar("checkpoints", default=None)
