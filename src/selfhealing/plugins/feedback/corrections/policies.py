"""Training the policy that sets the strength of a correction.

It is tried on disturbed pictures, at half and at full strength. The policy then minimises the
distance of the model's response from that to the clean picture. So it learns what helps this model,
which is often not what looks best. No gradient goes through the model.

A distance of the pictures themselves has a small weight beside that, since it is far less noisy.
It stands alone if there is no time to run the model.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing._internal.progress.display import track
from selfhealing._internal.torch.memory import releasing_memory
from selfhealing.api.correction import Corrector
from selfhealing.plugins.feedback.corrections.chain import Policy
from selfhealing.plugins.feedback.corrections.examples import Examples, is_changed, root, weighted
from selfhealing.plugins.feedback.corrections.response import Responder, Response
from selfhealing.plugins.feedback.detector import train_small_network

_BATCH, _JITTER = 128, 0.8
"""Noise of this deviation on the errors keeps a policy from learning its few samples by heart."""
_PICTURE_WEIGHT = 0.05
"""The weight of the pictures' log distance, beside the model's loss."""
_PRICE = 0.002
"""What a correction must take off the distance, to be worth its time."""
_MARGIN, _MARGIN_IF_TRAINED = 0.008, 0.06
"""What a change must take off the model's loss besides, since other pictures than the fit's gain
less. A trained one needs more, since it has learned to suit the classes that it is tried on."""
_TUNING_WEIGHTS = (1.0, 0.5, 3.0)
"""Those of the last state, the scores and the maps, which lean least to the data's classes."""
_CELL, _DETAIL_WEIGHT = 8, 6.0
"""Detail is compared in squares of this side, and its squared error counts this many times. A
sharpened edge helps even if it is a pixel off."""


class Trials:
    """Trains policies on one list of examples, which the corrections change in turn."""

    def __init__(self, examples: Sequence[Examples], responder: Responder | None) -> None:
        self._examples, self._responder = examples, responder
        self._sizes = [len(batch) for batch in examples]
        self._aims: list[Response] = []
        self._losses = examples[0].errors.new_zeros(sum(self._sizes))
        """The model's loss on each picture, as the policies so far leave it."""
        if responder is None:
            return
        distances = []
        for batch in releasing_memory(track(examples, "Seeing what damage does")):
            damaged, clean = batch.as_floats()
            aim = responder(clean)
            distances.append(responder.distances(responder(damaged), aim))
            self._aims.append(aim.without_maps())
        self._units = torch.cat(distances).nanmean(0).clamp(min=1e-12)
        self._losses = self._loss(torch.cat(distances))

    def train_correction(self, policy: Policy, corrector: Corrector) -> None:
        of_pictures, changed, of_model = [], [], self._losses[:, None].repeat(1, 3)
        batches = releasing_memory(track(self._examples, "Trying a correction"))
        for number, (batch, losses) in enumerate(
            zip(batches, of_model.split(self._sizes), strict=True)
        ):
            damaged, clean = batch.as_floats()
            proposed = corrector(damaged, batch.errors).clamp(0, 1)
            tried = damaged, (damaged + proposed) / 2, proposed
            of_pictures.append(_log_distances(tried, clean))
            changed.append(rows := is_changed(damaged, proposed))
            if self._responder is not None and rows.any():
                aim = self._aims[number].of(rows)
                losses[rows, 1:] = torch.stack([self._tried(x[rows], aim) for x in tried[1:]], 1)
        errors = torch.cat([batch.errors for batch in self._examples])
        margin = _MARGIN_IF_TRAINED if list(corrector.parameters()) else _MARGIN
        price = _PRICE + (0 if self._responder is None else margin) * torch.cat(changed)
        _train(policy, errors, of_model + _PICTURE_WEIGHT * torch.cat(of_pictures), price)
        self._losses = _between(of_model, policy.strength(errors))

    def model_loss(self, corrected: Tensor, clean: Tensor) -> Tensor:
        """Return a sum of the distances, each as a share of what usual damage makes it."""
        assert self._responder is not None
        with torch.no_grad():
            aim = self._responder(clean)
        shares = self._responder.distances(self._responder(corrected), aim) / self._units
        return shares @ shares.new_tensor(_TUNING_WEIGHTS)

    def _tried(self, pictures: Tensor, aim: Response) -> Tensor:
        assert self._responder is not None
        return self._loss(self._responder.distances(self._responder(pictures), aim))

    def _loss(self, distances: Tensor) -> Tensor:
        """Map the first two to between 0 and 1, since a wrong answer is no worse for being far."""
        return (distances / (distances + self._units))[:, :2].nan_to_num(1.0).sum(1)


def _train(policy: Policy, errors: Tensor, losses: Tensor, price: Tensor) -> None:
    def loss() -> Tensor:
        rows = torch.randint(len(errors), (_BATCH,))
        strength: Tensor = policy(errors[rows] + _JITTER * torch.randn_like(errors[rows]))[:, 0]
        return (_between(losses[rows], strength) + price[rows] * strength).mean()

    train_small_network(policy, loss)


def _between(losses: Tensor, strength: Tensor) -> Tensor:
    """Return the loss at each `strength`, on the parabola through those at 0, ½ and 1."""
    none, half, whole = losses.unbind(1)
    linear, square = 4 * half - 3 * none - whole, 2 * (none + whole) - 4 * half
    return none + strength * (linear + strength * square)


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
