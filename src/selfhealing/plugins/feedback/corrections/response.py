"""How the model responds to any pictures, as quickly as the hardware gives it.

A response is the model's scores, and its last state: the mean over the positions at its last block.
The scores say what matters to the task. The state is less noisy, and shows a change sooner. The
maps are whole states from the middle of the model, which also show where a picture has changed.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing._internal.models.input_sites import key_at
from selfhealing._internal.torch.fast import can_lower_precision, in_bfloat16, in_channels_last
from selfhealing.api.scores import placement
from selfhealing.api.tensors import Tensors, with_parts
from selfhealing.plugins.feedback.corrections.examples import Source

_MOST_ROUNDING = 0.01
"""A faster way to run the model may move its states by this distance. Damage moves them by 0.4."""
_DEPTHS = (0.5, 0.75)
"""The maps are taken at these shares of the model's blocks."""
_MOST_SCORES = 2**15
"""More scores than this for a picture, as for each of its pixels, are too many to keep."""


class Response(NamedTuple):
    state: Tensor
    scores: Tensor
    """They have no columns if they are too many."""
    maps: tuple[Tensor, ...] = ()

    def of(self, rows: Tensor) -> "Response":
        return Response(self.state[rows], self.scores[rows], tuple(x[rows] for x in self.maps))

    def without_maps(self) -> "Response":
        return self._replace(maps=())


class Responder:
    """Runs the model on pictures from 0 to 1, with no control."""

    def __init__(self, source: Source) -> None:
        self._fitting, self._chain = source.fitting, source.chain
        self._channels_last = self.in_bfloat16 = False
        blocks = [site for site in source.fitting.block_sites() if not site.is_input]
        places = sorted({round(depth * (len(blocks) - 1)) for depth in (*_DEPTHS, 1)})
        self._sites = [source.site, *(blocks[place] for place in places if blocks)]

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

    def __call__(self, pictures: Tensor) -> Response:
        seen: dict[int, Tensor] = {}

        def keep(index: int, state: Tensor) -> Tensor:
            seen[index] = state.clone()  # since the model may go on to change it in place
            return state

        with in_bfloat16(pictures.device, self.in_bfloat16):
            output = self._fitting.rollout(self._sites, self._as_inputs(pictures))(keep)
        scores = self._fitting.data.task.read(output).to(pictures.dtype)
        scores = scores if scores[0].numel() <= _MOST_SCORES else scores.new_zeros(len(scores), 0)
        states = [seen[index] for index in range(len(self._sites))]
        return Response(states[-1].to(pictures.dtype).mean(1), scores, tuple(states[1:-1]))

    def distances(self, response: Response, aim: Response) -> Tensor:
        """Return (batch, 3): how far the states lie apart, the scores and the maps.

        The states' distance stands in for one that `aim` has nothing for.
        """
        of_states, task = state_distance(response, aim), self._fitting.data.task
        of_scores = task.distance(response.scores, aim.scores) if aim.scores.numel() else of_states
        by_map = [
            1 - functional.cosine_similarity(own.to(of_states), other.to(of_states), 2).mean(1)
            for own, other in zip(response.maps, aim.maps, strict=False)
        ]
        of_maps = torch.stack(by_map or [of_states]).mean(0)
        return torch.stack([of_states, of_scores, of_maps], 1).clamp(min=0)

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


def state_distance(response: Response, aim: Response) -> Tensor:
    """Return one minus each sample's cosine."""
    return 1 - functional.cosine_similarity(response.state, aim.state)
