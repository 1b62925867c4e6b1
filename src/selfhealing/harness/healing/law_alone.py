"""What a trainer is handed when it trains a controller."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from math import ceil
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from selfhealing._internal.models.outputs import other_outputs, scores_in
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
        if self._batch_size is None or len(batch) <= max(2, self._batch_size):
            return self._one_pass(batch)
        # A model that ends in `squeeze()` needs two samples in each pass.
        passes = min(ceil(len(batch) / self._batch_size), len(batch) // 2)
        ends = [len(batch) * number // passes for number in range(passes + 1)]
        outputs = [
            checkpoint(self._one_pass, batch[start:end], use_reentrant=False)
            for start, end in pairwise(ends)
        ]
        parts = [{"logits": scores_in(output), **other_outputs(output)} for output in outputs]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _one_pass(self, batch: Any) -> Any:
        args, kwargs = self._arguments(batch)
        with own_random_stream(placement(self)[0]):
            return self._run(*args, **kwargs)
