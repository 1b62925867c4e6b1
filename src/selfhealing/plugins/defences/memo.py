"""MEMO: adaptation to each picture alone, by the entropy over its copies (Zhang et al., 2022)."""

from math import log

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin
from selfhealing.api.scores import class_scores
from selfhealing.plugins.defences.batch_norm import use_batch_statistics

_AREAS, _RATIOS = (0.08, 1.0), (3 / 4, 4 / 3)
"""The usual ranges of a random resized crop."""


class MEMO(Plugin):
    """One step on every weight, which makes the mean answer over random crops more certain.

    The weights are put back after each picture. The copies are random resized crops and mirror
    images, which is the paper's variant with standard augmentations. Its main one uses AugMix.
    """

    copies: PositiveInt = 32
    """Augmented copies of each picture."""
    learning_rate: Number = Field(default=2.5e-4, gt=0)
    """The paper's for a ResNet-50, with plain gradient descent."""
    prior: Number = Field(default=16, ge=0)
    """How many samples BatchNorm's training statistics count for, beside the picture."""

    def defend(self, model: nn.Module, data: Splits) -> nn.Module:
        if len(data.shape) != 3 or data.train.labels.ndim != 1:
            raise InputError("MEMO takes (channels, height, width) pictures, each of one class")
        return _Adapting(model.requires_grad_(False), self)


class _Adapting(nn.Module):
    def __init__(self, model: nn.Module, options: MEMO) -> None:
        super().__init__()
        self.model, self.options = model, options
        # In the paper, all the copies together count as one sample beside the prior.
        use_batch_statistics(model, options.prior, per_batch=True)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self._scores(one, self._adapted(one)) for one in x.split(1)])

    def _adapted(self, picture: Tensor) -> dict[str, Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            named = self.model.named_parameters()
            weights = {name: weight.detach().requires_grad_() for name, weight in named}
            copies = _random_crops(picture.detach().clone(), self.options.copies)
            log_mean = self._scores(copies, weights).log_softmax(1).logsumexp(0) - log(len(copies))
            entropy = -(log_mean.exp() * log_mean).sum()
            slopes = torch.autograd.grad(entropy, [*weights.values()], materialize_grads=True)
        rate, pairs = self.options.learning_rate, zip(weights.items(), slopes, strict=True)
        return {name: weight.detach() - rate * slope for (name, weight), slope in pairs}

    def _scores(self, x: Tensor, weights: dict[str, Tensor]) -> Tensor:
        return class_scores(functional_call(self.model, weights, (x,)))


def _random_crops(picture: Tensor, count: int) -> Tensor:
    areas = torch.empty(count).uniform_(*_AREAS)
    ratios = torch.empty(count).uniform_(*map(log, _RATIOS)).exp()
    sides = torch.stack([areas * ratios, areas / ratios], 1).sqrt().clamp(max=1)
    centres = (1 - sides) * (2 * torch.rand(count, 2) - 1)
    sides[:, 0] *= torch.randn(count).sign()
    maps = torch.cat([sides.diag_embed(), centres[..., None]], 2).to(picture)
    copies = picture.expand(count, -1, -1, -1)
    grid = functional.affine_grid(maps, list(copies.shape), align_corners=False)
    return functional.grid_sample(copies, grid, padding_mode="border", align_corners=False)
