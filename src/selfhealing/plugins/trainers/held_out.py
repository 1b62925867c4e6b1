"""Clean and attacked accuracy on held-out samples, while adversarial training is under way."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from math import sqrt
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.state import in_eval_mode, seeded
from selfhealing.api.tasks import criterion_for, output_loss
from selfhealing.api.threat import Bounds
from selfhealing.plugins.trainers.inner import InnerAttack

EXTRA_STEPS = 3
"""The check's attack takes this many more steps than training's, enough to see past overfitting."""
_CLEAN_WEIGHT = 0.25
"""Robustness is what was asked for, so a point of it is worth four of clean accuracy."""


@dataclass(frozen=True)
class Check:
    """Accuracies from 0 to 1."""

    clean: float
    trained: float
    """Under the attack that training uses."""
    attacked: float
    """Under a longer attack as well."""
    chance: float
    """That of the best constant answer."""
    samples: int

    @property
    def score(self) -> float:
        return self.attacked + _CLEAN_WEIGHT * self.clean

    @property
    def least_gap(self) -> float:
        """The share that only the longer attack breaks, less two standard errors."""
        gap = max(0.0, self.trained - self.attacked)
        return gap - 2 * sqrt(gap * (1 - gap) / self.samples)

    @property
    def error(self) -> float:
        """The most that the standard error of any of these can be."""
        return 0.5 / sqrt(self.samples)


def checked(
    model: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor]],
    attack: InnerAttack,
    bounds: Bounds,
) -> Check:
    """Every check draws the same random starts, so that checks differ by the weights alone."""
    longer = attack.model_copy(update={"steps": attack.steps + EXTRA_STEPS})
    rows, labels = [], []
    with in_eval_mode(model), seeded(0), torch.no_grad():
        for x, y in batches:
            survive = partial(_survivors, model, x, y, bounds)
            clean = _right(model(x), y)
            trained = survive(attack, clean)
            rows.append(torch.stack([clean, trained, survive(longer, trained)]).float().cpu())
            labels.append(y.cpu())
    every = torch.cat(labels)
    clean_share, trained_share, attacked = torch.cat(rows, 1).flatten(1).mean(1).tolist()
    return Check(
        clean_share, trained_share, attacked, criterion_for(every).chance(every), len(every)
    )


def _survivors(
    model: nn.Module, x: Tensor, y: Tensor, bounds: Bounds, attack: InnerAttack, right: Tensor
) -> Tensor:
    """Those of `right` that stay so under each of the attack's threats."""
    right = right.clone()
    for threat in attack.threats or [None]:
        if not (alive := right.reshape(len(x), -1).any(1)).any():
            break
        # A model that ends in `squeeze()` needs two samples.
        alive = alive if alive.sum() > 1 else torch.ones_like(alive)
        single = attack if threat is None else attack.model_copy(update={"threats": (threat,)})
        points = single.perturbed(x[alive], bounds, _loss(model, y[alive]))
        right[alive] &= _right(model(points), y[alive])
    return right


def _loss(model: nn.Module, labels: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda points: output_loss(model(points), labels)


def _right(output: Any, labels: Tensor) -> Tensor:
    criterion = criterion_for(labels)
    return criterion.hits(criterion.read(output), labels)
