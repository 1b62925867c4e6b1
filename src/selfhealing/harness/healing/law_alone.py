"""What a trainer is handed when it trains a controller."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from selfhealing._internal.models.outputs import sample_outputs
from selfhealing._internal.torch.state import own_random_stream
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.scores import placement


class LawAlone(nn.Module):
    """Shows a trainer the law alone, so that it never touches the model's modes or gradients."""

    def __init__(
        self,
        healed: ClosedLoop,
        arguments: Callable[[Any], tuple[Sequence[Any], Mapping[str, Any]]],
        batch_size: int | None,
    ) -> None:
        """`arguments` returns what the model is called with for a batch."""
        super().__init__()
        self.law, self._run = healed.law, healed.controlled
        self._arguments, self._batch_size = arguments, batch_size

    def forward(self, batch: Any) -> Any:
        """Run a batch of more than `batch_size` in several passes, with the memory of one."""
        parts = _in_passes(batch, self._batch_size)
        if len(parts) == 1:
            return self._one_pass(batch)
        return _joined([checkpoint(self._one_pass, part, use_reentrant=False) for part in parts])

    def _one_pass(self, batch: Any) -> Any:
        args, kwargs = self._arguments(batch)
        with own_random_stream(placement(self)[0]):
            return self._run(*args, **kwargs)


class Uncontrolled(nn.Module):
    """Runs the model without its controller, and is called as `LawAlone` is."""

    def __init__(
        self, model: nn.Module, output: Callable[[Any], Any], batch_size: int | None
    ) -> None:
        super().__init__()
        self.model, self._output, self._batch_size = model, output, batch_size

    def forward(self, batch: Any) -> Any:
        return _joined([self._output(part) for part in _in_passes(batch, self._batch_size)])


def _in_passes(batch: Any, size: int | None) -> list[Any]:
    """Split `batch` evenly. A model that ends in `squeeze()` needs two samples in each pass."""
    if size is None or len(batch) <= max(2, size):
        return [batch]
    passes = min(ceil(len(batch) / size), len(batch) // 2)
    ends = [len(batch) * number // passes for number in range(passes + 1)]
    return [batch[start:end] for start, end in pairwise(ends)]


def _joined(outputs: list[Any]) -> Any:
    if len(outputs) == 1:
        return outputs[0]
    if isinstance(outputs[0], Tensor):
        return torch.cat(outputs)
    parts = [sample_outputs(output) for output in outputs]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
