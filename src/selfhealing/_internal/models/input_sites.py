"""The sites at a model's inputs, whose layout no layer shows."""

from dataclasses import replace
from typing import Any

from selfhealing.api.control import Site
from selfhealing.api.layout import apparent_channels
from selfhealing.api.tensors import Key, Tensors

_LEAST_SIDE = 8
"""A square of at least this side is taken for a grey picture, and not for a sequence."""


def key_at(site: Site, example: Tensors) -> Key:
    """Return the key of the input that `site` is."""
    key = site.keyword if example.by_name else site.position
    assert key is not None
    return key


def with_channels_as_features(site: Site, example: Any) -> Site:
    """Move the features of a picture to its channels, if those come last or have no axis."""
    if not site.is_input:
        return site
    inputs = example.parts[key_at(site, example)] if isinstance(example, Tensors) else example
    if inputs.ndim == 3 and inputs.shape[1] == inputs.shape[2] >= _LEAST_SIDE:
        grid = tuple(inputs.shape[1:])
        return replace(site, grid=grid, features=1, feature_axis=-1, implied_feature=True)
    if apparent_channels(inputs) != "last":
        return site
    return replace(site, grid=tuple(inputs.shape[1:3]), features=inputs.shape[3], feature_axis=3)
