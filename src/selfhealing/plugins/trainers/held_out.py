"""Clean and attacked accuracy on held-out samples, while adversarial training is under way."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from math import sqrt

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.state import in_eval_mode, seeded
from selfhealing.api.data import Splits
from selfhealing.plugins.trainers.inner import InnerAttack

EXTRA_STEPS = 3
"""The check's attack takes this many more steps than training's, enough to see past overfitting."""
_CLEAN_WEIGHT = 0.25
"""Robustness is what was asked for, so a point of it is worth four of clean accuracy."""


@dataclass(frozen=True)
class Check:
    """A model's accuracies on the held-out samples, each from 0 to 1."""

    clean: float
    trained: float
    """The accuracy under the attack that training uses."""
    attacked: float
    """The accuracy under that attack and a longer one as well."""
    chance: float
    """The accuracy of the best constant answer."""
    samples: int

    @property
    def score(self) -> float:
        """The figure by which the best weights are chosen."""
        return self.attacked + _CLEAN_WEIGHT * self.clean

    @property
    def gap_lower_bound(self) -> float:
        """The share that only the longer attack breaks, less two standard errors."""
        gap = max(0.0, self.trained - self.attacked)
        return gap - 2 * sqrt(gap * (1 - gap) / self.samples)

    @property
    def error(self) -> float:
        """The most that the standard error of any of these can be."""
        return 0.5 / sqrt(self.samples)


def checked(
    model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], attack: InnerAttack, data: Splits
) -> Check:
    """Measure the model's accuracies on `batches`.

    Every check draws the same random starts, so that checks differ by the weights alone.
    """
    longer = attack.model_copy(update={"steps": attack.steps + EXTRA_STEPS})
    hits, labels = [], []
    with in_eval_mode(model), seeded(0), torch.no_grad():
        for x, y in batches:
            survivors = partial(_survivors, model, x, y, data)
            clean = _hits(model, x, y, data)
            trained = survivors(attack, clean)
            hits.append(torch.stack([clean, trained, survivors(longer, trained)]).float().cpu())
            labels.append(y.cpu())
    clean_share, trained_share, attacked_share = torch.cat(hits, 1).flatten(1).mean(1).tolist()
    chance = data.task.chance(torch.cat(labels))
    return Check(clean_share, trained_share, attacked_share, chance, sum(map(len, labels)))


def _survivors(
    model: nn.Module, x: Tensor, y: Tensor, data: Splits, attack: InnerAttack, right: Tensor
) -> Tensor:
    """Return which of the `right` answers stay so under each of the attack's threats."""
    right = right.clone()
    for threat in attack.threats or [None]:
        alive = right.reshape(len(x), -1).any(1)
        if not alive.any():
            break
        if alive.sum() == 1:  # a model that ends in `squeeze()` needs two samples
            alive = torch.ones_like(alive)
        one_threat = attack if threat is None else attack.model_copy(update={"threats": (threat,)})
        points = one_threat.perturbed(x[alive], data.bounds, partial(_loss, model, y[alive], data))
        right[alive] &= _hits(model, points, y[alive], data)
    return right


def _loss(model: nn.Module, labels: Tensor, data: Splits, points: Tensor) -> Tensor:
    return data.task.output_loss(model(points), labels)


def _hits(model: nn.Module, inputs: Tensor, labels: Tensor, data: Splits) -> Tensor:
    return data.task.hits(data.task.read(model(inputs)), labels)
