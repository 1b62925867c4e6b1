"""The few numbers of each sample's state that a monitor watches, at little cost beside the pass."""

from math import ceil

import torch
from torch import Tensor
from torch.linalg import vector_norm

from selfhealing._internal.torch.precision import at_least_single
from selfhealing.api.cause import channels_first
from selfhealing.api.control import Site
from selfhealing.api.layout import MOST_COLOURS

_MOST_CHANNELS, _MOST_FEATURES, _MOST_COLUMNS = 32, 64, 512
"""Of a wider map, inner vector or table, so many evenly spaced ones are watched."""
_SCALES = 3
_FLOOR = 1e-3
"""A size counts as at least this share of the sample's own root mean square."""

Features = dict[str, Tensor]
"""Groups of (batch, numbers), by what they measure."""


def features_at(site: Site, state: Tensor) -> Features:
    state = state.detach().to(at_least_single(state.dtype))
    if not site.grid or site.positions == 1:
        return {
            "values": _spaced(state.mean(1), _MOST_COLUMNS if site.is_input else _MOST_FEATURES)
        }
    values = _spaced(state.mT, _MOST_CHANNELS)
    mean, size = values.mean(2), vector_norm(values, dim=2) / values.shape[2] ** 0.5
    floor = _FLOOR * size.mean(1, keepdim=True) + 1e-30
    spread = (size.square() - mean.square()).clamp(min=0).sqrt()
    features = {"level": mean, "contrast": (spread + floor).log()}
    if site.is_input:
        features |= _of_an_input(_spaced(channels_first(site, state), _MOST_CHANNELS), floor)
    return features


def _spaced(values: Tensor, most: int) -> Tensor:
    return values[:, :: ceil(values.shape[1] / most)]


def _of_an_input(inputs: Tensor, floor: Tensor) -> Features:
    """Measure a picture's or a signal's extremes, colour, layout and detail at a few scales."""
    flat, axes = inputs.flatten(2), range(2, inputs.ndim)
    features = {"extremes": torch.stack([flat.amin(2).mean(1), flat.amax(2).mean(1)], 1)}
    if 1 < inputs.shape[1] <= MOST_COLOURS:
        features["colour"] = ((flat - flat.roll(1, 1)).abs().mean(2) + floor).log()
    halves, details = [], []
    for axis in axes:
        first, second = _halves(inputs, axis)
        halves.append((first.flatten(2).mean(2) - second.flatten(2).mean(2))[:, :MOST_COLOURS])
    for _ in range(_SCALES):
        sizes = []
        for axis in axes:
            steps = _twice_if_short(inputs, axis).diff(dim=axis).abs_()
            parts = [half.flatten(1).mean(1) for half in _halves(steps, axis)]
            large = vector_norm(steps.flatten(1), dim=1) / steps[0].numel() ** 0.5
            logs = (torch.stack([*parts, large], 1) + floor).log()
            halves.append(logs[:, :1] - logs[:, 1:2])
            sizes += [logs[:, :2].mean(1), logs[:, 2]]
        details.append(torch.stack(sizes, 1))
        for axis in axes:
            pairs = _twice_if_short(inputs, axis).unfold(axis, 2, 2)
            inputs = (pairs[..., 0] + pairs[..., 1]) / 2
    features["layout"], features["coarse detail"] = torch.cat(halves, 1), details[-1]
    features["fine detail"], features["middle detail"] = (own - details[-1] for own in details[:-1])
    return features


def _halves(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    half = ceil(values.shape[axis] / 2)
    return values.narrow(axis, 0, half), values.narrow(axis, -half, half)


def _twice_if_short(values: Tensor, axis: int) -> Tensor:
    return torch.cat([values, values], axis) if values.shape[axis] < 2 else values
