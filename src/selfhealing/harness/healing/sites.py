"""Finding a model's sites by watching it run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from selfhealing._internal.models.arguments import positional_parameters
from selfhealing._internal.models.scorer import run_checked
from selfhealing._internal.torch.batches import joined
from selfhealing.api.control import INPUT, Site, is_input_name
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.scores import main_tensor
from selfhealing.api.tensors import AnyTensors, Key, Tensors, parts_of
from selfhealing.harness.healing.hooks import hooked

PENULTIMATE = "penultimate"
_Shapes = dict[str, list[torch.Size | None]]
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_PASSIVE = (nn.Flatten, nn.Unflatten, nn.Identity, *_DROPOUTS)
_PROBES = (2, 3)
"""Two batch sizes. The axis that differs between their passes is the one that counts samples."""
_RECOMPUTED = (
    "runs under gradient checkpointing, which would run it again without control: switch that "
    "off in eval mode"
)
_LEFT_ALONE = ("mask", "ids", "length")
"""An input with one of these in its name says where or what the others are, and isn't damaged."""
_BODY_SHARE = 0.8
"""A child with this share of the weights is the network's body, and its blocks are the sites."""


def find_sites(model: nn.Module, example: Any, names: Sequence[str] | None) -> list[Site]:
    """Return the named sites, or else the input and the top-level blocks, in the order they run."""
    usable = _usable(model, example)
    inputs = [name for name in usable if is_input_name(name)]
    if names is None:
        _refuse_checkpointing(usable)
        names = inputs + _default_names(model, usable)
    names = [names] if isinstance(names, str) else list(names)
    if INPUT in names and isinstance(example, Tensors):
        if not inputs:
            raise InputError("all of the model's inputs are masks or ids, which are left alone")
        names = inputs + [name for name in names if name != INPUT]
    if not names:
        raise InputError("sites is empty: name at least one, such as 'input'")
    known = [INPUT, *inputs, *(name for name, _ in model.named_modules() if name)]
    if PENULTIMATE in names and PENULTIMATE not in known:
        names[names.index(PENULTIMATE)] = _penultimate(model, usable)
    for name in names:
        if name not in known:
            raise unknown("site", name, known)
        site = usable.get(name, "is never called, so name a module inside or around it")
        if isinstance(site, str):
            raise InputError(f"the site {name!r} {site}")
    return [site for name, site in usable.items() if name in names and isinstance(site, Site)]


def _penultimate(model: nn.Module, usable: dict[str, Site | str]) -> str:
    """Return the last submodule to finish before the last layer, such as a classifier's pooling."""
    order = [name for name in usable if not is_input_name(name)]
    layers = [
        place
        for place, name in enumerate(order)
        if any(weight.ndim > 1 for weight in model.get_submodule(name).parameters(recurse=False))
    ]
    before = order[: layers[-1]] if layers else []
    if not (names := [name for name in before if isinstance(usable[name], Site)]):
        raise InputError(f"the site {PENULTIMATE!r} needs a submodule before the last layer")
    return names[-1]


def layer_sites(model: nn.Module, example: Any) -> list[Site]:
    """Return a site after each layer before the head, or after the normalisation that follows it.

    That puts control just before each activation, where it can still change what fires.
    """
    _refuse_checkpointing(usable := _usable(model, example))
    return _after_layers(model, usable)[:-1]  # the last layer is the head


def weighted_names(model: nn.Module, example: Any) -> list[str]:
    """Return the names of the layers' sites, with the head, and of all normalisations."""
    _refuse_checkpointing(usable := _usable(model, example))
    layers = {site.name for site in _after_layers(model, usable)}
    inner = [site.name for site in usable.values() if isinstance(site, Site) and not site.is_input]
    return [name for name in inner if name in layers or is_normalisation(model.get_submodule(name))]


def _after_layers(model: nn.Module, usable: dict[str, Site | str]) -> list[Site]:
    modules = [name for name in usable if not is_input_name(name)]
    mixing = [name for name in modules if _is_layer(model.get_submodule(name))]
    holders = {name[:end] for name in mixing for end, letter in enumerate(name) if letter == "."}
    sites: list[Site] = []
    after_layer = False
    for name, site in usable.items():
        if isinstance(site, Site) and name in mixing and name not in holders:
            sites.append(site)
        elif isinstance(site, Site) and after_layer and name not in holders:
            normalises = bool(model.get_submodule(name).state_dict())
            if normalises and site.size == sites[-1].size and site.features == sites[-1].features:
                sites[-1] = site
        after_layer = bool(sites) and sites[-1].name == name and name in mixing
    return sites


def normalisation_sites(model: nn.Module, example: Any) -> list[Site]:
    """Return a site after each normalisation, in the order that they run."""
    _refuse_checkpointing(usable := _usable(model, example))
    inner = [site for site in usable.values() if isinstance(site, Site) and not site.is_input]
    return [site for site in inner if is_normalisation(model.get_submodule(site.name))]


def is_normalisation(module: nn.Module) -> bool:
    """Go by the class's name. A `Normalize` only rescales the input by constants."""
    return "Norm" in type(module).__name__.replace("Normali", "")


def _refuse_checkpointing(usable: dict[str, Site | str]) -> None:
    if inside := [name for name, site in usable.items() if site == _RECOMPUTED]:
        raise InputError(f"the submodule {inside[-1]!r} {_RECOMPUTED}")


def _usable(model: nn.Module, example: Any) -> dict[str, Site | str]:
    """Return the site of each module that runs, or why it has none, in the order they finish."""
    (few, repeated), (more, _) = (_watch(model, joined([example[:1]] * n)) for n in _PROBES)
    usable = {
        name: _RECOMPUTED if name in repeated else _site(model, name, few[name], more.get(name, []))
        for name in few
    }
    if not isinstance(example, Tensors):
        return usable
    keywords = [parameter.name for parameter in positional_parameters(model)]
    for key, part in example.parts.items():
        position, keyword = _position_and_keyword(key, keywords)
        site = usable.pop(name := input_name(example, key))
        if isinstance(site, Site) and not _is_mask_or_id(part, keyword):
            usable[name] = replace(site, position=position, keyword=keyword)
    return dict(sorted(usable.items(), key=lambda pair: not is_input_name(pair[0])))


def input_name(batch: AnyTensors, key: Key) -> str:
    """Return the name of the site at one of the batch's inputs."""
    return f"{INPUT}:{key}" if isinstance(batch, Tensors) else INPUT


def _position_and_keyword(key: Key, keywords: list[str]) -> tuple[int | None, str | None]:
    """Return both ways to give an argument, since the healed model may be called in either."""
    if isinstance(key, int):
        return key, keywords[key] if key < len(keywords) else None
    return keywords.index(key) if key in keywords else None, key


def _is_mask_or_id(values: Tensor, keyword: str | None) -> bool:
    """Return whether a floating-point input holds only 0 and 1, counts, or is named as such."""
    is_named = any(word in (keyword or "").lower().split("_")[-1] for word in _LEFT_ALONE)
    are_counts = values.ndim == 1 and bool((values % 1 == 0).all())
    return is_named or are_counts or bool(((values == 0) | (values == 1)).all())


def output_shapes(model: nn.Module, inputs: AnyTensors) -> dict[str, torch.Size]:
    """Return the shape of each input, and of what each module returned first."""
    shapes = _watch(model, inputs)[0]
    return {name: calls[0] for name, calls in shapes.items() if calls[0] is not None}


def _watch(model: nn.Module, inputs: Any) -> tuple[_Shapes, set[str]]:
    """Return the shapes that each module returned, and the modules under gradient checkpointing."""
    shapes: _Shapes = {}
    for key, part in parts_of(inputs).items() if isinstance(inputs, AnyTensors) else ():
        is_id = isinstance(inputs, Tensors) and not part.is_floating_point()
        shapes[input_name(inputs, key)] = [None if is_id else part.shape]
    repeated = set[str]()

    def note(name: str, _args: Any, output: Any) -> None:
        if any(frame.f_code.co_filename == checkpoint.__file__ for frame, _ in walk_stack(None)):
            repeated.add(name)
        tensor = main_tensor(output)
        floating = tensor is not None and tensor.is_floating_point() and not tensor.is_nested
        shapes.setdefault(name, []).append(
            tensor.shape if tensor is not None and floating else None
        )

    with hooked({module: partial(note, name) for name, module in hookable(model)}):
        run_checked(model, inputs) if isinstance(inputs, AnyTensors) else model(inputs)
    return shapes, repeated


def hookable(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the submodules on which hooks can be set. TorchScript modules take none."""
    for name, module in model.named_modules():
        if name not in ("", INPUT) and not isinstance(module, torch.jit.ScriptModule):
            yield name, module


def _site(
    model: nn.Module, name: str, few: list[torch.Size | None], more: list[torch.Size | None]
) -> Site | str:
    """Return the site at `name`, or the reason why there can be none."""
    if len(few) != 1 or len(more) != 1:
        return f"runs {len(few)} times in one pass, so name the block around it"
    shape, other = few[0], more[0]
    if shape is None or other is None:
        return "returns no floating-point tensor"
    sizes = list(zip(shape, other, strict=False))
    grown = [axis for axis, (before, after) in enumerate(sizes) if before != after]
    if len(shape) != len(other) or [sizes[axis] for axis in grown] != [_PROBES]:
        return "has no axis that counts the samples"
    axes = [axis for axis in range(len(shape)) if axis != grown[0]]
    if not axes:
        return Site(name, (), 1)
    module = model if is_input_name(name) else model.get_submodule(name)
    first = _features_first(module, [shape[axis] for axis in axes], is_input_name(name))
    feature = axes.pop(0 if first else -1)
    return Site(name, tuple(shape[axis] for axis in axes), shape[feature], grown[0], feature)


def _features_first(module: nn.Module, sizes: list[int], at_input: bool) -> bool:
    """Return whether a sample is (channels, ...), as convolutions have it, or (..., features)."""
    layers = [part for part in module.modules() if list(part.parameters(recurse=False))]
    layer = layers[0 if at_input else -1] if layers else None
    if len(sizes) == 2:
        return isinstance(layer, nn.Conv1d | nn.BatchNorm1d)
    if isinstance(layer, nn.Linear) and not at_input:
        return not layer.out_features == sizes[-1] != sizes[0]
    return True


def _default_names(model: nn.Module, usable: dict[str, Site | str]) -> list[str]:
    """Return the top-level blocks before the head. A run of bare layers counts as one block."""
    order = {name: index for index, name in enumerate(usable)}
    units = [pair for pair in _units(model, "", usable) if isinstance(usable.get(pair[0]), Site)]
    units.sort(key=lambda pair: order[pair[0]])
    blocks: list[list[str]] = []
    for name, module in units:
        if _is_layer(module):
            blocks.append([name])
        elif blocks and not isinstance(module, _PASSIVE):
            blocks[-1].append(name)
    return [block[-1] for block in blocks[:-1]]


def _units(
    holder: nn.Module, prefix: str, usable: dict[str, Site | str]
) -> Iterator[tuple[str, nn.Module]]:
    """Yield `holder`'s children, with lists of blocks and the body of the network opened."""
    for name, child in holder.named_children():
        path, inner = prefix + name, list(child.modules())
        lists = any(isinstance(part, nn.ModuleList) for part in child.children())
        # A lone residual block has no container in it, and stays whole.
        body = _weights(child) > _BODY_SHARE * _weights(holder) and any(
            isinstance(part, nn.Sequential | nn.ModuleList) and sum(map(_is_layer, part)) > 1
            for part in inner
        )
        if len(inner) > 1 and (lists or body or not isinstance(usable.get(path), Site)):
            yield from _units(child, path + ".", usable)
        else:
            yield path, child


def _is_layer(module: nn.Module) -> bool:
    """Return whether it mixes values, as activations and normalisations don't."""
    return any(weight.ndim > 1 for weight in module.parameters())


def _weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
