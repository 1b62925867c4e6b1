"""Changes to a shared model that last for one pass, and that other threads don't meet."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from threading import Lock, RLock, get_ident, local
from typing import Any

import torch
from torch import nn

from selfhealing._internal.torch.state import in_eval_mode

Hook = Callable[[Any, Any], Any]
"""Maps a module's arguments and output to the output that replaces it."""

_lock, _thread = RLock(), local()
_replacing = Counter[nn.Module]()
"""How many passes have replaced each module's `forward`."""
_passes: dict[nn.Module, tuple[int, ExitStack]] = {}
"""How many passes each model is in, and what puts its modes back."""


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


@contextmanager
def replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Run each module's replacement in place of its `forward`, for this thread and block only."""
    outer = getattr(_thread, "forwards", {})
    with _lock:
        for module in forwards:
            if not _replacing[module]:
                vars(module)["forward"] = partial(_dispatch, module)
            _replacing[module] += 1
    _thread.forwards = {**outer, **forwards}
    try:
        with EAGER:
            yield
    finally:
        _thread.forwards = outer
        with _lock:
            for module in forwards:
                _replacing[module] -= 1
                if not _replacing[module]:
                    del vars(module)["forward"], _replacing[module]


def _dispatch(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run this thread's replacement of the module's `forward`, or else the usual one."""
    if replacement := getattr(_thread, "forwards", {}).get(module):
        return replacement(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def has_own_forward(module: nn.Module) -> bool:
    """Return whether someone else has put a `forward` on this very module."""
    forward = vars(module).get("forward")
    is_ours = isinstance(forward, partial) and forward.func is _dispatch
    return forward is not None and not is_ours


@contextmanager
def in_eval_mode_for_a_pass(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode. Threads share its modes, so the last pass puts them back."""
    with _lock:
        passes, stack = _passes.get(model) or (0, ExitStack())
        modules = [model]
        for module in modules:  # quicker than `modules()`, which builds every name
            modules += [child for child in module._modules.values() if child is not None]
        if any(module.training for module in modules):
            stack.enter_context(in_eval_mode(model))
        _passes[model] = passes + 1, stack
    try:
        yield
    finally:
        with _lock:
            if (passes := _passes.pop(model)[0] - 1) == 0:
                stack.close()
            else:
                _passes[model] = passes, stack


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
