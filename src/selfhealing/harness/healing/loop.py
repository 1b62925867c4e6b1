"""Running an unmodified model with its sites steered, through temporary forward hooks."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import get_ident
from typing import Any

from torch import Tensor, nn

from selfhealing.api.control import Site, Steer
from selfhealing.api.errors import InputError
from selfhealing.api.scores import main_tensor

INPUT = "input"


def with_main_tensor(output: Any, tensor: Tensor) -> Any:
    """`output` with `tensor` in the place of its main one."""
    old = main_tensor(output)
    if isinstance(output, Tensor):
        return tensor
    if isinstance(output, tuple | list):
        parts = [tensor if part is old else part for part in output]
        return getattr(output, "_make", type(output))(parts)
    changed = copy.copy(output)
    if isinstance(changed, MutableMapping):
        changed[next(key for key in changed if output[key] is old)] = tensor
    else:
        object.__setattr__(changed, "logits", tensor)
    return changed


@contextmanager
def hooked(hooks: Mapping[nn.Module, Callable[[Any, Any], Any]]) -> Iterator[None]:
    """Call `hook(args, output)` after each module, for this thread and this block only."""
    thread = get_ident()

    def call(module: nn.Module, args: Any, output: Any) -> Any:
        return hooks[module](args, output) if get_ident() == thread else None

    with ExitStack() as stack:
        for module in hooks:
            stack.callback(module.register_forward_hook(call).remove)
        yield


def run_steered(
    model: nn.Module,
    sites: Sequence[Site],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    steer: Steer,
) -> Any:
    """`model(*args, **kwargs)`, with the state at each site replaced by `steer`'s."""

    def steered(index: int, _args: Any, output: Any) -> Any:
        site, tensor = sites[index], main_tensor(output)
        if tensor is None:
            raise InputError(f"the site {site.name!r} was given no tensor")
        state = site.state(tensor)
        if state.shape[2] != site.features:
            raise InputError(
                f"the site {site.name!r} was fitted on {site.features} features, "
                f"but got a tensor of shape {tuple(tensor.shape)}"
            )
        return with_main_tensor(output, site.tensor(steer(index, state), tensor))

    if sites[0].name == INPUT:
        if args:
            args = (steered(0, (), args[0]), *args[1:])
        else:
            floats = (
                k for k, v in kwargs.items() if isinstance(v, Tensor) and v.is_floating_point()
            )
            key = next(floats, "")
            kwargs = {**kwargs, key: steered(0, (), kwargs.get(key))}
    hooks = {
        model.get_submodule(site.name): partial(steered, index)
        for index, site in enumerate(sites)
        if site.name != INPUT
    }
    with hooked(hooks):
        return model(*args, **kwargs)
