"""Training the policy that sets a correction's strength.

A correction is tried on disturbed pictures, at half and at full strength. The policy then minimises
the distance of the model's last state from that on the clean picture. So it learns what helps this
model, which is often not what looks best. No gradient goes through the model.

A distance of the pictures themselves has a small weight beside that, since it is far less noisy.
It stands alone if there is no time to run the model.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.progress.display import track
from selfhealing._internal.torch.memory import releasing_memory
from selfhealing.api.correction import Corrector
from selfhealing.plugins.feedback.corrections.examples import Examples, root, weighted
from selfhealing.plugins.feedback.corrections.states import LastState, state_distance
from selfhealing.plugins.feedback.detector import train_small_network

_BATCH, _JITTER = 128, 0.3
"""Noise of this deviation on the errors keeps a policy from learning its few samples by heart."""
_PICTURE_WEIGHT = 0.05
"""The weight of the pictures' log distance, beside the states' distance."""
_PRICE = 0.002
"""What a correction must take off the distance, to be worth its time."""
_LEAST_CHANGE = 0.012
"""The model isn't run for a smaller root mean square change, which is taken to do nothing."""
_CELL, _DETAIL_WEIGHT = 8, 6.0
"""Detail is compared in squares of this side, and its squared error counts this many times. A
sharpened edge helps even if it is a pixel off."""


class Scorer:
    """Scores corrections on a fixed list of examples, which the corrections change in turn."""

    def __init__(self, last_state: LastState | None) -> None:
        self._last_state = last_state
        self._aims: dict[int, Tensor] = {}
        self._known: dict[int, tuple[Tensor, Tensor]] = {}
        """By batch, the errors at which the states' distances were measured, and those."""

    def distances(self, number: int, batch: Examples, corrector: Corrector) -> Tensor:
        """Return (batch, 3): the distance at the strengths 0, ½ and 1."""
        damaged, clean = batch.as_floats()
        proposed = corrector(damaged, batch.errors).clamp(0, 1)
        tried = damaged, (damaged + proposed) / 2, proposed
        distances: Tensor = _PICTURE_WEIGHT * _log_distances(tried, clean)
        rows = (proposed - damaged).square().mean((1, 2, 3)).sqrt() > _LEAST_CHANGE
        if self._last_state is None or not rows.any():
            return distances
        if number not in self._aims:
            self._aims[number] = self._last_state(clean)
            self._known[number] = (
                torch.full_like(batch.errors, torch.nan),
                clean.new_zeros(len(clean)),
            )
        aims, (errors, before) = self._aims[number], self._known[number]
        if (stale := rows & (errors != batch.errors).any(1)).any():
            before[stale] = state_distance(self._last_state(damaged[stale]), aims[stale])
            errors[stale] = batch.errors[stale]
        after = [state_distance(self._last_state(x[rows]), aims[rows]) for x in tried[1:]]
        distances[rows] += torch.stack([before[rows], *after], 1).nan_to_num(1.0)
        return distances


def train_policy(
    policy: nn.Module, corrector: Corrector, examples: Sequence[Examples], scorer: Scorer
) -> None:
    """Between the three strengths, the distance is taken for a parabola."""
    batches = enumerate(releasing_memory(track(examples, "Trying a correction")))
    measured = [scorer.distances(number, batch, corrector) for number, batch in batches]
    errors, (none, half, whole) = torch.cat([b.errors for b in examples]), torch.cat(measured).T
    linear, square = 4 * half - 3 * none - whole + _PRICE, 2 * (none + whole) - 4 * half

    def loss() -> Tensor:
        rows = torch.randint(len(errors), (_BATCH,))
        strength: Tensor = policy(errors[rows] + _JITTER * torch.randn_like(errors[rows]))[:, 0]
        return (strength * (linear[rows] + strength * square[rows])).mean()

    train_small_network(policy, loss)


def _log_distances(tried: Sequence[Tensor], clean: Tensor) -> Tensor:
    detail = _detail(clean)
    squares = [
        weighted(pictures - clean).square().mean(1)
        + _DETAIL_WEIGHT * (_detail(pictures) - detail).square().mean(1)
        for pictures in tried
    ]
    return root(torch.stack(squares, 1)).log()


def _detail(pictures: Tensor) -> Tensor:
    """Return the mean size of the grey differences along each axis, in each square."""
    grey = pictures.mean(1, keepdim=True)
    sizes = (grey.diff(dim=axis).abs() for axis in (2, 3))
    return torch.cat([functional.avg_pool2d(x, _CELL, ceil_mode=True).flatten(1) for x in sizes], 1)
