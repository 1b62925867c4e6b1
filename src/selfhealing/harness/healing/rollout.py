"""Running an unmodified model with its sites steered, through temporary forward hooks."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from inspect import signature
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing.api.control import (
    INPUT,
    Rollout,
    Site,
    Steer,
    leave_alone,
    masked,
    on_grid,
    real_positions,
)
from selfhealing.api.errors import InputError
from selfhealing.api.scores import main_tensor, placement
from selfhealing.api.tensors import Key
from selfhealing.harness.healing.hooks import hooked
from selfhealing.harness.healing.wired import Wired


def with_main_tensor(output: Any, tensor: Tensor) -> Any:
    """Return `output` with `tensor` in the place of its main one."""
    old = main_tensor(output)
    if isinstance(output, Tensor):
        return tensor
    if isinstance(output, (tuple, list)):
        parts = [tensor if part is old else part for part in output]
        return getattr(output, "_make", type(output))(parts)
    changed = copy.copy(output)
    if isinstance(changed, MutableMapping):
        changed[next(key for key in changed if output[key] is old)] = tensor
    else:
        object.__setattr__(changed, "logits", tensor)
    return changed


def bind(
    model: nn.Module, sites: Sequence[Site], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Rollout:
    """Return `model(*args, **kwargs)` as a function of how its sites are steered."""
    run = partial(_run_steered, model, sites, args, kwargs)
    show_inputs = partial(_show_inputs, sites, args, kwargs) if sites[0].is_input else None
    return Rollout(run, _stages(model, sites), sites[0].tokens, show_inputs)


def has_gaps(sites: Sequence[Site], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether the input is a site, and may hold NaN or infinity."""
    given = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    return sites[0].is_input and not all(value.sum().isfinite() for value in given)


def _token_mask(args: Sequence[Any], kwargs: Mapping[str, Any], model: nn.Module) -> Tensor | None:
    """Return the attention mask, if it marks any padding. A traced graph must be ready for some."""
    model = model.model if isinstance(model, Wired) else model
    mask = kwargs.get("attention_mask")
    if mask is None and len(args) > 1:
        mask = dict(zip(signature(model.forward).parameters, args, strict=False)).get(
            "attention_mask"
        )
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    return mask.bool() if torch.compiler.is_compiling() or not mask.all() else None


def _stages(model: nn.Module, sites: Sequence[Site]) -> list[Callable[[Tensor], Tensor]] | None:
    """Return the maps from each site's state to the next one's, if the model is a plain chain."""
    if not isinstance(model, nn.Sequential) or type(model).forward is not nn.Sequential.forward:
        return None
    # Not `named_children`, which leaves out repeats: a chain may use one activation several times.
    names = [INPUT, *model._modules]
    if any(site.name not in names for site in sites):
        return None

    def stage(start: Site, end: Site, state: Tensor) -> Tensor:
        shape = (len(state), *start.grid, start.features)
        values = state.reshape(shape).movedim((0, -1), (start.batch_axis, start.feature_axis))
        values = values.to(placement(model)[1], memory_format=torch.contiguous_format, copy=True)
        for name in names[names.index(start.name) + 1 : names.index(end.name) + 1]:
            values = model.get_submodule(name)(values)
        return end.state(values)

    return [partial(stage, start, end) for start, end in pairwise(sites)]


def _run_steered(
    model: nn.Module,
    sites: Sequence[Site],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    steer: Steer,
) -> Any:
    """Run `model(*args, **kwargs)`, with the state at each site replaced by `steer`'s.

    A sample that holds NaN or infinity at the first site is left alone at every site: the model
    may know how to fill such a gap, and the controller doesn't.
    """
    if steer is leave_alone and not isinstance(model, Wired):
        return model(*args, **kwargs)

    def steered(index: int, _args: Any, output: Any) -> Any:
        site, tensor = sites[index], main_tensor(output)
        acted[index] = True
        state = _checked_state(site, tensor)
        assert tensor is not None
        if index == 0 and (torch.compiler.is_compiling() or not state.sum().isfinite()):
            readable.append(state.isfinite().flatten(1).all(1)[:, None, None])
        changed = steer(index, state)
        if readable:
            changed = torch.where(readable[0], changed, state)
        if mask is not None:
            changed = torch.where(real_positions(state)[..., None], changed, state)
        return with_main_tensor(output, site.tensor(changed, tensor))

    acted = [False] * len(sites)
    readable: list[Tensor] = []  # which samples have no gap at the first site, if any may have one
    mask = _token_mask(args, kwargs, model) if sites[0].tokens else None
    if not sites[0].is_input:  # a solver runs the model many times, and that may work in place
        args = [value.clone() if isinstance(value, Tensor) else value for value in args]
    args, kwargs = _with_inputs_steered(sites, args, kwargs, steered)
    hooks = {
        site.name: partial(steered, index) for index, site in enumerate(sites) if not site.is_input
    }
    with masked(mask):
        if isinstance(model, Wired):
            output = model(hooks, args, kwargs)
        else:
            with hooked({model.get_submodule(name): hook for name, hook in hooks.items()}):
                output = model(*args, **kwargs)
    if not all(acted):
        raise did_not_act(sites[acted.index(False)])
    return output


def _with_inputs_steered(
    sites: Sequence[Site],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    steered: Callable[[int, Any, Any], Any],
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    for index, site in enumerate(sites):
        if not site.is_input:
            break
        key, given = _input_at(site, args, kwargs)
        with on_grid(_grid(site, given)):
            changed = steered(index, (), given)
        if isinstance(key, int):
            args = [*args[:key], changed, *args[key + 1 :]]
        else:
            kwargs = {**kwargs, key: changed}
    return args, kwargs


def _show_inputs(
    sites: Sequence[Site],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    watch: Callable[[int, Tensor], object],
) -> None:
    for index, site in enumerate(sites):
        if site.is_input:
            given = _input_at(site, args, kwargs)[1]
            with on_grid(_grid(site, given)):
                watch(index, _checked_state(site, main_tensor(given)))


def _input_at(site: Site, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Key, Any]:
    """Return an input site's argument, with its position or name.

    A single input is the first argument or, if all are named, the first floating-point one.
    """
    position, keyword = site.position, site.keyword or ""
    if site.name == INPUT:
        floats = [
            key
            for key, value in kwargs.items()
            if isinstance(value, Tensor) and value.is_floating_point()
        ]
        position, keyword = 0, floats[0] if floats else ""
    if position is not None and position < len(args):
        return position, args[position]
    return keyword, kwargs.get(keyword)


def _grid(site: Site, given: Any) -> tuple[int, ...]:
    _checked_state(site, tensor := main_tensor(given))
    assert tensor is not None
    return site.grid_in(tensor)


def _checked_state(site: Site, tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise InputError(f"the site {site.name!r} was given no tensor")
    state = site.state(tensor) if tensor.ndim > site.feature_axis or tensor.ndim == 1 else None
    if state is None or state.shape[2] != site.features:
        raise InputError(
            f"the site {site.name!r} was fitted on {site.features} features, "
            f"but got a tensor of shape {tuple(tensor.shape)}"
        )
    return state


def did_not_act(site: Site) -> InputError:
    return InputError(
        f"the site {site.name!r} didn't act, because the model ran without calling that module: "
        "heal the plain model, and compile the healed one"
    )
