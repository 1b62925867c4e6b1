"""Clean and attacked accuracy on held-out samples, while adversarial training is under way."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from math import sqrt

import torch
from torch import Tensor, nn

from selfhealing._torch.state import in_eval_mode, seeded
from selfhealing.api.data import IGNORED
from selfhealing.api.scores import class_scores, task_loss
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
            clean = _right(class_scores(model(x)), y)
            trained = survive(attack, clean)
            rows.append(torch.stack([clean, trained, survive(longer, trained)]).float().cpu())
            labels.append(y.cpu())
    every = torch.cat(labels)
    clean_share, trained_share, attacked = torch.cat(rows, 1).flatten(1).mean(1).tolist()
    return Check(clean_share, trained_share, attacked, _chance(every), len(every))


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
        right[alive] &= _right(class_scores(model(points)), y[alive])
    return right


def _loss(model: nn.Module, labels: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda points: task_loss(class_scores(model(points)), labels, per_sample=True)


def _right(scores: Tensor, labels: Tensor) -> Tensor:
    """Per sample or, with several labels to a sample, per label. NaN is never right."""
    if labels.ndim == 1:
        return (scores.argmax(1) == labels) & scores.isfinite().all(1)
    return (((scores > 0) == labels) | (labels == IGNORED)) & scores.isfinite()


def _chance(labels: Tensor) -> float:
    if labels.ndim == 1:
        return float(labels.bincount().max()) / len(labels)
    return float(torch.maximum((labels != 0).float().mean(0), (labels != 1).float().mean(0)).mean())
