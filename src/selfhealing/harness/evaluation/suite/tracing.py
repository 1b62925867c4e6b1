"""TorchScript as ordinary operations, which the surrogate backward passes can then watch."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from selfhealing.api.scores import score_tensor


def is_scripted(model: nn.Module) -> bool:
    return any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())


class Traced(nn.Module):
    """Replays the operations of one call. A trace fixes its batch size, so batches are padded."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._call = lambda inputs: score_tensor(model(inputs))
        self._traces: dict[int, Any] = {}

    def forward(self, inputs: Tensor) -> Any:
        size = max(2, 1 << (len(inputs) - 1).bit_length())
        if size not in self._traces:
            with ThreadPoolExecutor(1) as apart:  # which no surrogate in force here can watch
                self._traces[size] = apart.submit(self._trace, inputs, size).result()
        return self._traces[size](_padded(inputs, size))[: len(inputs)]

    def _trace(self, inputs: Tensor, size: int) -> Any:
        unfused = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
        with torch.no_grad(), unfused:
            return make_fx(self._call)(_padded(inputs.detach(), size))


def _padded(inputs: Tensor, size: int) -> Tensor:
    return inputs.index_select(0, torch.arange(size, device=inputs.device) % len(inputs))
