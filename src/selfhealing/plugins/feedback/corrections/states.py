"""The distance between the model's last states on corrected and on clean pictures.

It is one minus the cosine of their means over the positions, at the model's last block. On a
ResNet-50, matching earlier states gained less, and matching the first ones did harm.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing._internal.torch.fast import can_lower_precision, in_bfloat16, in_channels_last
from selfhealing.api.control import Site
from selfhealing.api.method import Fitting
from selfhealing.api.scores import placement
from selfhealing.api.tensors import parts_of, with_parts
from selfhealing.plugins.feedback.corrections.chain import Chain

_MOST_ROUNDING = 0.01
"""A faster way to run the model may move its states by this distance. Damage moves them by 0.4."""


class _DeepEnough(Exception):
    """Ends a pass of the model at the site that is compared."""


def last_block(fitting: Fitting) -> Site | None:
    """Return the last block before the head that still has positions, or else the very last."""
    blocks = [site for site in fitting.block_sites() if not site.is_input]
    blocks = [site for site in blocks if site.positions > 1] or blocks
    return blocks[-1] if blocks else None


class StateDistance:
    def __init__(self, fitting: Fitting, picture: Site, block: Site, chain: Chain) -> None:
        self._fitting, self._sites, self._chain = fitting, [picture, block], chain
        self._channels_last = self._bfloat16 = False

    def __call__(self, inputs: Any, corrected: Tensor, clean: Tensor) -> Tensor:
        """Put each of the two in the place of the pictures of `inputs`, and compare the states."""
        with torch.no_grad():
            aim = self._state(inputs, clean)
        return _distance(self._state(inputs, corrected), aim)

    def speed_up(self, inputs: Any, clean: Tensor) -> None:
        """Use the channels-last layout and bfloat16, each if the states stay close."""
        exact = self._state(inputs, clean)

        def is_close() -> bool:
            try:
                return bool(_distance(self._state(inputs, clean), exact) < _MOST_ROUNDING)
            except RuntimeError:  # a `view` of the plain layout, or no such kernel
                return False

        self._channels_last = self._sites[0].feature_axis == 1
        self._channels_last = self._channels_last and is_close()
        self._bfloat16 = can_lower_precision(*placement(self._fitting.model))
        self._bfloat16 = self._bfloat16 and is_close()

    def _state(self, inputs: Any, pictures: Tensor) -> Tensor:
        seen: list[Tensor] = []

        def steer(index: int, state: Tensor) -> Tensor:
            if index == 0:
                return self._chain.state(pictures)
            seen.append(state.to(pictures.dtype).mean(1))
            raise _DeepEnough

        if self._channels_last:  # which the pictures then get too
            parts = {key: in_channels_last(part) for key, part in parts_of(inputs).items()}
            inputs = with_parts(inputs, parts)
        with suppress(_DeepEnough), in_bfloat16(pictures.device, self._bfloat16):
            self._fitting.rollout(self._sites, inputs)(steer)
        return seen[0]


def _distance(state: Tensor, aim: Tensor) -> Tensor:
    return 1 - functional.cosine_similarity(state, aim).mean()
