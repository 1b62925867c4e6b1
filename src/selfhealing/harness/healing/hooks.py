"""Forward hooks that last for one pass, in eager mode and inside a compiled graph."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from threading import Lock, get_ident
from typing import Any

import torch
from torch import nn

from selfhealing._torch.state import set_mode

Hook = Callable[[Any, Any], Any]
"""Maps a module's arguments and output to the output that replaces it."""


@contextmanager
def hooked(hooks: Mapping[nn.Module, Hook]) -> Iterator[None]:
    """Call `hook(args, output)` after each module, for this thread and this block only."""
    thread = get_ident()

    def call(module: nn.Module, args: Any, output: Any) -> Any:
        return hooks[module](args, output) if get_ident() == thread else None

    with ExitStack() as stack:
        if hooks:
            stack.enter_context(EAGER)
        for module in hooks:
            stack.callback(module.register_forward_hook(call).remove)
        yield


class _Eager:
    """Sets compiled code aside, since it would skip hooks that were added after it was traced.

    Torch has one such switch for all threads, so the last of them to leave resets it.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._stance = Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            # Nothing is compiled until the compiler is loaded, and loading it takes seconds.
            if not self._users and "torch._dynamo" in sys.modules:
                # Torch refuses inside a compiled function. A skipped site is still an error then.
                with suppress(RuntimeError):
                    self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


EAGER = _Eager()


class Wired(nn.Module):
    """A copy of a model that shares its tensors, in eval mode, with lasting hooks at `names`.

    A compiler can't trace the adding of a hook, but it can trace one that is already there.
    """

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model = copy.deepcopy(model, {id(each): each for each in shared_tensors(model)})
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
