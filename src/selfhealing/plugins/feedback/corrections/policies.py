"""Training the policy that sets a correction's strength. It takes no pass of the model.

The policy minimises a distance from the clean pictures, of their pixels and of how much detail each
part has. The second matters more to a model: a sharpened edge helps even if it is a pixel off.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing.api.correction import Corrector
from selfhealing.plugins.feedback.corrections.examples import Examples, root, weighted
from selfhealing.plugins.feedback.detector import train_small_network

_BATCH, _DROPOUT = 128, 0.1
_PRICE = 0.03
"""What a correction must take off the logarithm of the distance, to be worth its time."""
_CELL, _DETAIL_WEIGHT = 8, 6.0
"""Detail is compared in squares of this side, and its squared error counts this many times."""


def train_policy(policy: nn.Module, corrector: Corrector, examples: Sequence[Examples]) -> None:
    """The log distance is measured at three strengths, and taken for a parabola through them."""
    errors = torch.cat([batch.errors for batch in examples])
    none, half, whole = torch.cat([_log_distances(corrector, batch) for batch in examples]).T
    linear, square = 4 * half - 3 * none - whole + _PRICE, 2 * (none + whole) - 4 * half

    def loss() -> Tensor:
        rows = torch.randint(len(errors), (_BATCH,))
        strength: Tensor = policy(functional.dropout(errors[rows], _DROPOUT))[:, 0]
        return (strength * (linear[rows] + strength * square[rows])).mean()

    train_small_network(policy, loss)


def _log_distances(corrector: Corrector, batch: Examples) -> Tensor:
    damaged, clean = batch.as_floats()
    proposed, detail = corrector(damaged, batch.errors).clamp(0, 1), _detail(clean)
    squares = [
        weighted(pictures - clean).square().mean(1)
        + _DETAIL_WEIGHT * (_detail(pictures) - detail).square().mean(1)
        for pictures in (damaged, (damaged + proposed) / 2, proposed)
    ]
    return root(torch.stack(squares, 1)).log()


def _detail(pictures: Tensor) -> Tensor:
    """Return the mean size of the grey differences along each axis, in each square."""
    grey = pictures.mean(1, keepdim=True)
    sizes = (grey.diff(dim=axis).abs() for axis in (2, 3))
    return torch.cat([functional.avg_pool2d(x, _CELL, ceil_mode=True).flatten(1) for x in sizes], 1)
