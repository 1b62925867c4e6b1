"""TorchScript as ordinary operations, which the surrogate backward passes can then watch."""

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
        self._methods = _script_methods(model)
        self._traces: dict[int, Any] = {}

    def forward(self, inputs: Tensor) -> Any:
        size = max(2, 1 << (len(inputs) - 1).bit_length())
        if size not in self._traces:
            self._traces[size] = self._trace(inputs, size)
        return self._traces[size](_padded(inputs, size))[: len(inputs)]

    def _trace(self, inputs: Tensor, size: int) -> Any:
        # After a few calls TorchScript keeps an optimised graph, whose trace has no gradient.
        for method in self._methods:
            method._debug_flush_compilation_cache()
        unfused = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
        without_surrogates = torch._C.DisableTorchFunction()
        with torch.no_grad(), unfused, without_surrogates:
            return make_fx(self._call)(_padded(inputs.detach(), size))


def _script_methods(model: nn.Module) -> list[Any]:
    scripts = (part._c for part in model.modules() if isinstance(part, torch.jit.ScriptModule))
    return [script._get_method(name) for script in scripts for name in script._method_names()]


def _padded(inputs: Tensor, size: int) -> Tensor:
    return inputs.index_select(0, torch.arange(size, device=inputs.device) % len(inputs))
