"""A model with lasting hooks. A compiler can't trace the adding of one, but can trace its call."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from selfhealing._internal.torch.state import set_mode
from selfhealing.harness.healing.hooks import Hook


class Wired(nn.Module):
    """A copy of a model that shares its tensors, in eval mode, with lasting hooks at `names`."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        # Pruning leaves a computed weight on the module, which can't be copied.
        attributes = (value for module in model.modules() for value in vars(module).values())
        tensors = [*shared_tensors(model), *filter(torch.is_tensor, attributes)]
        self.model = copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
        self.switchboard = _Switchboard()
        for name in names:
            hook = partial(_relay, self.switchboard, name)
            self.model.get_submodule(name).register_forward_hook(hook)
        set_mode(self, False)

    def forward(
        self, hooks: Mapping[str, Hook], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        self.switchboard.hooks = hooks
        output = self.model(*args, **kwargs)
        self.switchboard.hooks = None
        return output


def shared_tensors(model: nn.Module) -> list[torch.Tensor]:
    return list(chain(model.parameters(), model.buffers()))


class _Switchboard:
    hooks: Mapping[str, Hook] | None = None


def _relay(board: _Switchboard, name: str, _module: nn.Module, args: Any, output: Any) -> Any:
    assert board.hooks is not None
    return board.hooks[name](args, output)
