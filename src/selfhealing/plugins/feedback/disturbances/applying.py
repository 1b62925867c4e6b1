"""Applying a list of disturbances to a batch, of one input or of several."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from selfhealing._internal.registry.corruptions import FunctionCorruption
from selfhealing.api.control import INPUT, Site
from selfhealing.api.errors import InputError, brief
from selfhealing.api.layout import OnImages
from selfhealing.api.region import clipped
from selfhealing.api.tensors import Batch, Key, Tensors, as_given, parts_of, with_parts
from selfhealing.api.threat import Bounds, Corruption, edges
from selfhealing.plugins.feedback.disturbances.mixture import Disturbances

Layout = Literal["first", "last", "none"]
"""Where an input's channels are. A recording of shape (batch, time) has no axis for them."""
_ALL_AT_ONCE = 0.3
"""The chance that each further input of a sample is disturbed too."""


def layouts_at(sites: Sequence[Site]) -> dict[str, Layout]:
    """Return where the channels of each picture or signal are, by its position and its name."""
    layouts: dict[str, Layout] = {}
    for site in sites:
        if site.is_input and site.grid:
            layout: Layout = "first" if site.feature_axis == 1 else "last"
            keys = (0,) if site.name == INPUT else (site.position, site.keyword)
            layouts |= dict.fromkeys(map(str, keys), "none" if site.implied_feature else layout)
    return layouts


def disturbed(
    corruptions: Sequence[Corruption], batch: Batch, bounds: Any, layouts: Mapping[str, Layout]
) -> Batch:
    """Return a copy of `batch` in which each sample has met one of `corruptions`.

    For several inputs, `bounds` has those of each that may change. `layouts` is by the same keys.
    """
    ranges: Mapping[Key, Bounds] = bounds if isinstance(batch, Tensors) else {0: bounds}
    result: Any = batch.clone()
    chosen = torch.randint(len(corruptions), (len(batch),))
    for index, corruption in enumerate(corruptions):
        if not (rows := chosen == index).any():
            continue
        # The bounds may be only the clean data's range, which a user's drift can leave.
        if isinstance(corruption, FunctionCorruption):
            result[rows] = _by_function(corruption, batch[rows])
        else:
            result[rows] = _by_plugin(corruption, batch[rows], ranges, layouts)
    return with_parts(batch, parts_of(result))


def _by_plugin(
    corruption: Corruption, batch: Any, ranges: Mapping[Key, Bounds], layouts: Mapping[str, Layout]
) -> Any:
    """Disturb one input of each sample, and perhaps others."""
    parts = dict(parts_of(batch))
    keys = list(ranges)
    if len(keys) > 1 and isinstance(corruption, OnImages):
        keys = [key for key in keys if parts[key].ndim == 4] or keys
    main = torch.randint(len(keys), (len(batch),))
    for index, key in enumerate(keys):
        if not (rows := (main == index) | (torch.rand(len(batch)) < _ALL_AT_ONCE)).any():
            continue
        limits = edges(ranges[key], parts[key])
        own = _for_layout(corruption, layouts.get(str(key)))
        parts[key][rows] = clipped(own.apply(parts[key][rows], limits), limits)
    return with_parts(batch, parts)


def _for_layout(corruption: Corruption, layout: Layout | None) -> Corruption:
    """Tell `corruption` where the channels are, unless its options say so."""
    if isinstance(corruption, Disturbances) or (
        isinstance(corruption, OnImages) and layout != "none"
    ):
        return corruption.model_copy(update={"channels": corruption.channels or layout})
    return corruption


def _by_function(corruption: FunctionCorruption, batch: Any) -> Any:
    """Hand a user's function its batch: one tensor, or a tuple or a dict as the data had."""
    if isinstance(batch, Tensor):
        return corruption.apply(batch, None)
    name, given = corruption.settings["name"], batch.clone().parts
    function: Any = corruption.function
    try:
        returned = function(as_given(Tensors(given)))
        changed = Tensors({key: torch.as_tensor(returned[key]).to(x) for key, x in given.items()})
    except (TypeError, ValueError, RuntimeError, AttributeError, LookupError) as error:
        raise InputError(
            f"the corruption {name} must take and return all of the model's inputs: {brief(error)}"
        ) from error
    if any(changed.parts[key].shape != part.shape for key, part in given.items()):
        raise InputError(f"the corruption {name} must return values of its inputs' shapes")
    return changed
