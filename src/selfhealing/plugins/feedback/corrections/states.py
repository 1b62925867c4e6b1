"""The model's last state on any pictures, as quickly as the hardware gives it.

It is the mean over the positions at the model's last block, in which a change shows sooner than in
an answer, whatever the task is.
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
from selfhealing.api.tensors import Tensors, with_parts
from selfhealing.plugins.feedback.corrections.chain import Chain
from selfhealing.plugins.feedback.samples import key_at

_MOST_ROUNDING = 0.01
"""A faster way to run the model may move its states by this distance. Damage moves them by 0.4."""


class _DeepEnough(Exception):
    """Ends a pass of the model at the site that is compared."""


def last_block(fitting: Fitting) -> Site | None:
    """Return the last block before the head that still has positions, or else the very last."""
    blocks = [site for site in fitting.block_sites() if not site.is_input]
    blocks = [site for site in blocks if site.positions > 1] or blocks
    return blocks[-1] if blocks else None


class LastState:
    def __init__(self, fitting: Fitting, picture: Site, block: Site, chain: Chain) -> None:
        self._fitting, self._sites, self._chain = fitting, [picture, block], chain
        self._channels_last = self.in_bfloat16 = False

    def speed_up(self, clean: Tensor) -> None:
        """Use the channels-last layout and bfloat16, each if the states on `clean` stay close."""
        exact = self(clean)

        def is_close() -> bool:
            try:
                return bool(state_distance(self(clean), exact).mean() < _MOST_ROUNDING)
            except RuntimeError:  # a `view` of the plain layout, or no such kernel
                return False

        self._channels_last = self._sites[0].feature_axis == 1
        self._channels_last = self._channels_last and is_close()
        self.in_bfloat16 = can_lower_precision(*placement(self._fitting.model))
        self.in_bfloat16 = self.in_bfloat16 and is_close()

    def __call__(self, pictures: Tensor) -> Tensor:
        """Return (batch, features), for pictures from 0 to 1."""
        seen: list[Tensor] = []

        def steer(index: int, state: Tensor) -> Tensor:
            if index == 0:
                return state
            seen.append(state.to(pictures.dtype).mean(1))
            raise _DeepEnough

        with suppress(_DeepEnough), in_bfloat16(pictures.device, self.in_bfloat16):
            self._fitting.rollout(self._sites, self._as_inputs(pictures))(steer)
        return seen[0]

    def _as_inputs(self, pictures: Tensor) -> Any:
        """Return the model's inputs, with any masks or ids taken from the first sample."""
        site, example = self._sites[0], self._fitting.data.example
        values = self._chain.state(pictures).unflatten(1, pictures.shape[2:])
        values = (
            values.squeeze(-1) if site.implied_feature else values.movedim(-1, site.feature_axis)
        )
        values = in_channels_last(values) if self._channels_last else values.contiguous()
        key = key_at(site, example) if isinstance(example, Tensors) else 0
        return with_parts(example[torch.zeros(len(pictures), dtype=torch.long)], {key: values})


def state_distance(states: Tensor, aims: Tensor) -> Tensor:
    """Return one minus each sample's cosine."""
    return 1 - functional.cosine_similarity(states, aims)
