"""Faults in the pipeline of pictures. Those of range and order apply to signals too."""

from collections.abc import Iterator
from itertools import permutations
from math import log
from typing import Any, Literal

import torch
from pydantic import Field
from scipy.optimize import brentq
from torch import Tensor

from selfhealing._internal.models.prepared import along_channels
from selfhealing.api.cause import Cause, CleanInputs
from selfhealing.api.layout import MOST_COLOURS
from selfhealing.api.options import Number

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_PUBLISHED = (
    _IMAGENET,
    ((0.5,), (0.5,)),
    ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),
    ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),
    ((0.1307,), (0.3081,)),
)
"""The usual means and deviations: ImageNet's, that for −1..1, two of CIFAR-10's, and MNIST's."""
_SRGB, _MOST_GAMMA = 2.2, 5.0
_LEAST_CHANGE = 0.15
"""A gamma within this logarithm of 1 is none, and one as near to sRGB's is taken for that."""
_VALUES_FOR_GAMMA, _STRIDE = 2**14, 1_000_003
"""So many values are taken, a large prime apart, which spreads them over all places."""


def _are_pictures(recent: Tensor) -> bool:
    return recent.ndim == 4 and recent.shape[1] <= MOST_COLOURS


def _range_of(clean: CleanInputs) -> dict[str, Any]:
    assert clean.low is not None and clean.high is not None
    return {"low": clean.low.tolist(), "high": clean.high.tolist()}


class _BeforeNormalisation(Cause):
    """A fault in the values from 0 to 1, which the pipeline may then have normalised."""

    low: tuple[Number, ...] = (0.0,)
    """What black is in the model's input, for all channels or for each."""
    high: tuple[Number, ...] = (1.0,)
    """What white is."""

    def undone(self, inputs: Tensor) -> Tensor:
        low, high = along_channels(self.low, inputs), along_channels(self.high, inputs)
        return low + (high - low) * self.undone_from_0_to_1((inputs - low) / (high - low))

    def undone_from_0_to_1(self, values: Tensor) -> Tensor:
        raise NotImplementedError


class ChannelOrder(_BeforeNormalisation):
    """The channels come in another order."""

    order: tuple[int, ...] = (2, 1, 0)
    """The channels to take, in turn, to put them right."""

    @classmethod
    def candidates(cls, recent: Tensor, clean: CleanInputs) -> Iterator[Cause]:
        if recent.ndim == 2 or recent.shape[1] > MOST_COLOURS:
            return
        _, *orders = permutations(range(recent.shape[1]))
        scaled = _range_of(clean)
        for order in reversed(orders):
            yield cls(order=order)
            if len(set(scaled["low"])) > 1:
                yield cls(order=order, **scaled)

    @classmethod
    def subtle(cls, example: Tensor) -> Iterator[Cause]:
        if _are_pictures(example) and example.shape[1] == 3:
            yield cls()

    @property
    def description(self) -> str:
        if self.order == (2, 1, 0):
            return "the colour channels are swapped, as BGR is for RGB"
        return f"the channels are swapped, and belong in the order {list(self.order)}"

    def undone_from_0_to_1(self, values: Tensor) -> Tensor:
        return values[:, list(self.order)]


Turn = Literal["upside-down", "mirrored", "half", "clockwise", "anticlockwise", "transposed"]
_TURNS: dict[Turn, tuple[str, bool, tuple[int, ...]]] = {
    "upside-down": ("flipped upside down", False, (2,)),
    "mirrored": ("flipped from left to right", False, (3,)),
    "half": ("upside down, rotated by a half turn", False, (2, 3)),
    "clockwise": ("rotated by a quarter turn clockwise", True, (2,)),
    "anticlockwise": ("rotated by a quarter turn anticlockwise", True, (3,)),
    "transposed": ("transposed, which is a quarter turn and a flip", True, ()),
}
"""Each one's words, whether its inverse swaps the axes, and which axes that then reverses."""


class Orientation(Cause):
    """Where mirrored pictures look as clean ones do, a turn can't be told from its mirror image."""

    turn: Turn = "upside-down"
    """What has happened to the pictures."""

    @classmethod
    def candidates(cls, recent: Tensor, clean: CleanInputs) -> Iterator[Cause]:
        for turn, (_, transposes, _) in _TURNS.items() if _are_pictures(recent) else ():
            if not transposes or recent.shape[2] == recent.shape[3]:
                yield cls(turn=turn)

    @classmethod
    def subtle(cls, example: Tensor) -> Iterator[Cause]:
        if _are_pictures(example):
            yield cls(turn="upside-down")
            if example.shape[2] == example.shape[3]:
                yield cls(turn="clockwise")

    @property
    def description(self) -> str:
        return f"the pictures are {_TURNS[self.turn][0]}"

    def undone(self, inputs: Tensor) -> Tensor:
        _, transposes, reversed_axes = _TURNS[self.turn]
        inputs = inputs.transpose(2, 3) if transposes else inputs
        return inputs.flip(reversed_axes) if reversed_axes else inputs


class Inversion(_BeforeNormalisation):
    """Black and white have changed places."""

    @classmethod
    def candidates(cls, recent: Tensor, clean: CleanInputs) -> Iterator[Cause]:
        if _are_pictures(recent):
            yield cls(**_range_of(clean))

    @property
    def description(self) -> str:
        return "the pictures are inverted, as a negative is"

    def undone_from_0_to_1(self, values: Tensor) -> Tensor:
        return 1 - values


class ValueRange(_BeforeNormalisation):
    """Bytes or 16-bit values weren't divided by their largest, or were divided twice."""

    factor: Number = Field(default=255, gt=0)
    """What the values have been multiplied by."""

    @classmethod
    def candidates(cls, recent: Tensor, clean: CleanInputs) -> Iterator[Cause]:
        for factor in (255, 1 / 255, 2**15, 2**-15, 2**16 - 1) if recent.ndim > 2 else ():
            yield cls(factor=factor)
            if _are_pictures(recent) and any(_range_of(clean)["low"]):
                yield cls(factor=factor, **_range_of(clean))

    @property
    def description(self) -> str:
        if self.factor > 1:
            return f"the values' range is 0..{self.factor:.0f} where it should be 0..1"
        return f"the values' range is too small, as if divided by {1 / self.factor:.0f} once more"

    def undone_from_0_to_1(self, values: Tensor) -> Tensor:
        return values / self.factor


class Normalisation(Cause):
    """(x − mean)/std has been applied once too often, or not at all."""

    twice: bool = True
    """Without it, the normalisation is missing."""
    mean: tuple[Number, ...] = _IMAGENET[0]
    """For all channels or for each."""
    std: tuple[Number, ...] = _IMAGENET[1]
    """Likewise."""

    @classmethod
    def candidates(cls, recent: Tensor, clean: CleanInputs) -> Iterator[Cause]:
        if not _are_pictures(recent):
            return
        assert clean.low is not None and clean.high is not None
        is_normalised = bool((clean.low < 0).all())
        mean, std = clean.mean, clean.std
        if is_normalised:  # its range shows by what
            mean, std = -clean.low / (clean.high - clean.low), 1 / (clean.high - clean.low)
        own = tuple(mean.tolist()), tuple(std.tolist())
        for means, stds in (own, *_PUBLISHED) if is_normalised else (*_PUBLISHED, own):
            if len(means) in (1, recent.shape[1]) and all(stds):
                yield cls(twice=True, mean=means, std=stds)
                if is_normalised:
                    yield cls(twice=False, mean=means, std=stds)

    @property
    def description(self) -> str:
        mean, std = (", ".join(f"{x:.3g}" for x in values) for values in (self.mean, self.std))
        how = "applied twice" if self.twice else "missing"
        return f"normalisation is {how}, with a mean near {mean} and a deviation near {std}"

    def undone(self, inputs: Tensor) -> Tensor:
        mean, std = along_channels(self.mean, inputs), along_channels(self.std, inputs)
        return inputs * std + mean if self.twice else (inputs - mean) / std


class Gamma(_BeforeNormalisation):
    """The values have been raised to a power. It is estimated from their mean."""

    gamma: Number = Field(default=_SRGB, gt=0)
    """That power."""

    @classmethod
    def candidates(cls, recent: Tensor, clean: CleanInputs) -> Iterator[Cause]:
        if not _are_pictures(recent):
            return
        assert clean.low is not None and clean.high is not None
        low, width = clean.low, clean.high - clean.low
        values = ((recent.movedim(1, -1) - low) / width).flatten().clamp(0, 1)
        values = values[torch.arange(_VALUES_FOR_GAMMA) * _STRIDE % len(values)]
        wanted = float(((clean.mean - low) / width).mean())

        def excess(gamma: float) -> float:
            return float((values ** (1 / gamma)).mean()) - wanted

        if not excess(1 / _MOST_GAMMA) < 0 < excess(_MOST_GAMMA):
            return
        gamma = float(brentq(excess, 1 / _MOST_GAMMA, _MOST_GAMMA, xtol=0.002))
        usual = [known for known in (_SRGB, 1 / _SRGB) if abs(log(gamma / known)) < _LEAST_CHANGE]
        for power in (*usual, gamma) if abs(log(gamma)) > _LEAST_CHANGE else ():
            yield cls(gamma=power, **_range_of(clean))

    @property
    def description(self) -> str:
        return f"the pictures have had a gamma of about {self.gamma:.2g} applied"

    def undone_from_0_to_1(self, values: Tensor) -> Tensor:
        return values.clamp(min=0) ** (1 / self.gamma)
