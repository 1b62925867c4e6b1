"""How the model responds to any pictures, as quickly as the hardware gives it.

A response is the model's scores, and its last state: the mean over the positions at its last block.
The scores say what matters to the task. The state is less noisy, and shows a change sooner.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing._internal.torch.fast import can_lower_precision, in_bfloat16, in_channels_last
from selfhealing.api.control import Site
from selfhealing.api.method import Fitting
from selfhealing.api.scores import placement
from selfhealing.api.tensors import Tensors, with_parts
from selfhealing.plugins.feedback.law import FeedbackLaw
from selfhealing.plugins.feedback.recentring import recentred
from selfhealing.plugins.feedback.samples import key_at

_MOST_ROUNDING = 0.01
"""A faster way to run the model may move its states by this distance. Damage moves them by 0.4."""
_MOST_SCORES = 2**15
"""More scores than this for a picture, as for each of its pixels, are too many to keep."""


class Response(NamedTuple):
    state: Tensor
    scores: Tensor
    """They have no columns if they are too many."""

    def of(self, rows: Tensor) -> "Response":
        return Response(self.state[rows], self.scores[rows])


class Responder:
    """Runs the model on pictures from 0 to 1, with no control but any recentring."""

    def __init__(self, fitting: Fitting, law: FeedbackLaw, sites: Sequence[Site]) -> None:
        self._fitting, self._law = fitting, law
        self._channels_last = self.in_bfloat16 = False
        last = fitting.block_sites()[-1]
        recentring = list(sites if law.recentring is not None else sites[:1])
        self._sites = recentring + [last] * (last.name not in [site.name for site in recentring])
        self._last = [site.name for site in self._sites].index(last.name)
        self._recentred = range(1, len(recentring))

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

    def __call__(self, pictures: Tensor, recentring: float = 0.0) -> Response:
        seen: list[Tensor] = []

        def steer(index: int, state: Tensor) -> Tensor:
            if recentring and index in self._recentred:
                clean: Any = self._law.projections[index]
                state = recentred(state, clean, pictures.new_tensor([recentring]))
            if index == self._last:
                seen.append(state.to(pictures.dtype).mean(1))
            return state

        with in_bfloat16(pictures.device, self.in_bfloat16):
            output = self._fitting.rollout(self._sites, self._as_inputs(pictures))(steer)
        scores = self._fitting.data.task.read(output).to(pictures.dtype)
        is_small = scores[0].numel() <= _MOST_SCORES
        return Response(seen[0], scores if is_small else scores.new_zeros(len(scores), 0))

    def distances(self, response: Response, aim: Response) -> Tensor:
        """Return (batch, 2): how far the states lie apart, and the scores."""
        of_states, task = state_distance(response, aim), self._fitting.data.task
        of_scores = task.distance(response.scores, aim.scores) if aim.scores.numel() else of_states
        return torch.stack([of_states, of_scores], 1).clamp(min=0)

    def _as_inputs(self, pictures: Tensor) -> Any:
        """Return the model's inputs, with any masks or ids taken from the first sample."""
        site, example = self._sites[0], self._fitting.data.example
        assert self._law.chain is not None
        values = self._law.chain.state(pictures).unflatten(1, pictures.shape[2:])
        values = (
            values.squeeze(-1) if site.implied_feature else values.movedim(-1, site.feature_axis)
        )
        values = in_channels_last(values) if self._channels_last else values.contiguous()
        key = key_at(site, example) if isinstance(example, Tensors) else 0
        return with_parts(example[torch.zeros(len(pictures), dtype=torch.long)], {key: values})


def state_distance(response: Response, aim: Response) -> Tensor:
    """Return one minus each sample's cosine."""
    return 1 - functional.cosine_similarity(response.state, aim.state)
