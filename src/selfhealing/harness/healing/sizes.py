"""The axes along which a model takes inputs of any size, found by trying larger ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from selfhealing.api.control import Site
from selfhealing.api.layout import MOST_COLOURS
from selfhealing.api.tensors import AnyTensors, Batch, Key, parts_of, with_parts
from selfhealing.harness.healing.sites import input_name, output_shapes

FreeAxes = Mapping[Key, Sequence[int]]
"""For each input, the axes whose size may change."""


def free_axes(run: Callable[[Any], Any], example: AnyTensors) -> FreeAxes:
    """Return the axes that can be doubled without making `run` fail.

    Axes of one size are tried together first, such as a square's sides or a signal and its mask.
    """
    by_size: dict[int, list[tuple[Key, int]]] = {}
    for key, part in parts_of(example).items():
        for axis, size in enumerate(part.shape[1:], 1):
            if size > MOST_COLOURS:  # a shorter axis holds channels, even if more would do
                by_size.setdefault(size, []).append((key, axis))
    free: list[tuple[Key, int]] = []

    def works(axes: list[tuple[Key, int]]) -> bool:
        try:
            run(doubled(example[:2], _by_input(free + axes)))
        except Exception:  # a model may refuse a size in any way
            return False
        return True

    for group in by_size.values():
        if works(group):
            free += group
        elif len(group) > 1:
            for member in group:
                free += [member] if works([member]) else []
    return _by_input(free)


def doubled(batch: Batch, axes: FreeAxes) -> Batch:
    """Return `batch` at twice its size along `axes`."""
    parts = dict(parts_of(batch))
    for key, own_axes in axes.items():
        for axis in own_axes:
            parts[key] = torch.cat([parts[key], parts[key]], axis)
    return with_parts(batch, parts)


def at_any_size(model: nn.Module, example: AnyTensors, sites: Sequence[Site]) -> list[Site]:
    """Return the sites with their features on an axis that doesn't grow with the input.

    A site that has no such axis, as a recording of shape (batch, time) hasn't, gets one feature.
    """
    example = example[torch.zeros(2, dtype=torch.long)]
    axes = free_axes(lambda batch: output_shapes(model, batch), example)
    usual, larger = (output_shapes(model, batch) for batch in (example, doubled(example, axes)))
    inputs = {input_name(example, key) for key in parts_of(example)}
    layers = [name for name in usual if name not in inputs]
    # A table's model may take further columns too, but none of its layers grows with them.
    grow = any(usual[name] != larger.get(name) and _has_weights(model, name) for name in layers)
    if not grow and all(part.ndim <= 2 for part in parts_of(example).values()):
        return list(sites)
    return [_with_fixed_features(site, usual[site.name], larger.get(site.name)) for site in sites]


def _with_fixed_features(site: Site, usual: torch.Size, larger: torch.Size | None) -> Site:
    if site.implied_feature or larger is None or len(larger) != len(usual) or len(usual) == 1:
        return site
    if usual[site.feature_axis] == larger[site.feature_axis]:
        return site
    axes = [axis for axis in range(len(usual)) if axis != site.batch_axis]
    feature_axis = next((axis for axis in axes if usual[axis] == larger[axis]), None)
    grid = tuple(usual[axis] for axis in axes if axis != feature_axis)
    if feature_axis is None:
        return replace(site, grid=grid, features=1, feature_axis=-1, implied_feature=True)
    return replace(site, grid=grid, features=usual[feature_axis], feature_axis=feature_axis)


def _has_weights(model: nn.Module, name: str) -> bool:
    return next(model.get_submodule(name).parameters(), None) is not None


def _by_input(axes: list[tuple[Key, int]]) -> FreeAxes:
    return {key: [axis for own, axis in axes if own == key] for key, _ in axes}
