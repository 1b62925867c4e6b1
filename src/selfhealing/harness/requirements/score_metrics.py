"""What a model's scores show besides its decisions: ranking, calibration and other thresholds."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from math import nan
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from selfhealing.harness.core.stats import CONFIDENCE, Interval, Share
from selfhealing.harness.requirements.verdicts.means import Array, mean_interval

_BINS, _THRESHOLDS = 10, 101


@dataclass(frozen=True)
class Scored:
    """Each row's score for the positive class. Each method takes the rows to measure."""

    scores: Tensor
    truth: Tensor | None
    """Whether each row is truly of that class."""
    weights: Tensor | None

    @cached_property
    def calibrates(self) -> bool:
        """Whether calibration has a meaning: there are labels, and the scores are chances."""
        return self.truth is not None and bool(((self.scores >= 0) & (self.scores <= 1)).all())

    def metrics(self) -> dict[str, Callable[[Tensor], Interval | None]]:
        found: dict[str, Callable[[Tensor], Interval | None]]
        found = {"mean score": lambda rows: self._mean(self.scores[rows], rows)}
        found |= {} if self.truth is None else {"AUC": self.auc}
        chances = {"Brier score": self.brier, "calibration error": self.calibration_error}
        return {**found, **(chances if self.calibrates else {})}

    def auc(self, rows: Tensor) -> Interval | None:
        """With DeLong's error, on the logit scale. It is undefined on rows of one class."""
        scores, truth, weights = self._arrays(rows)
        if truth.all() or not truth.any():
            return None
        sides = [(scores[each], weights[each] / weights[each].sum()) for each in (truth, ~truth)]
        wins = [_share_below(sides[0][0], *sides[1]), 1 - _share_below(sides[1][0], *sides[0])]
        value = min(1.0, float(wins[0] @ sides[0][1]))
        error = (
            sum(((w * (x - value)) ** 2).sum() for x, (_, w) in zip(wins, sides, strict=True))
            ** 0.5
        )
        if min(value, 1 - value) < 1e-12 or not error:  # no spread to go by: take it as a rate
            smaller = rows[torch.from_numpy(truth == (truth.mean() < 0.5))]
            rate = Share.of(torch.full((len(smaller),), value))
            return Interval(value, rate.low, rate.high, len(rows))
        half = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * error / (value * (1 - value))
        low, high = special.expit(special.logit(value) + np.array([-half, half])).tolist()
        return Interval(value, low, high, len(rows))

    def brier(self, rows: Tensor) -> Interval:
        return self._mean(self._misses(rows).square(), rows)

    def calibration_error(self, rows: Tensor) -> Interval:
        """The mean distance of score from outcome over ten bins. Noise alone makes it positive."""
        misses, bins = self._misses(rows), self._bins(rows)
        gaps = bins.bincount(misses * torch.from_numpy(self._arrays(rows)[2]))
        found = self._mean(misses * gaps.sign()[bins], rows)
        return Interval(found.value, max(0.0, found.low), found.high, found.n)

    def calibration(self, rows: Tensor) -> list[dict[str, Any]]:
        """For each tenth of the scale, the mean score and the share that is truly positive."""
        assert self.truth is not None
        bins = self._bins(rows)
        return [
            {
                "score": self._mean(self.scores[own], own).value,
                **asdict(self._mean(self.truth[own].double(), own)),
            }
            for own in (rows[bins == each] for each in bins.unique())
        ]

    @cached_property
    def thresholds(self) -> Array:
        return np.unique(np.quantile(self.scores.numpy(), np.linspace(0, 1, _THRESHOLDS)))

    def rates(self, rows: Tensor) -> dict[str, Array]:
        """Each rate, were the rows with a score of at least each threshold selected."""
        scores, truth, weights = self._arrays(rows)
        places = self.thresholds.searchsorted(scores, "right")
        hits, alarms = (
            np.bincount(places, weights * each, len(self.thresholds) + 1)[::-1].cumsum()[::-1]
            for each in (truth, ~truth)
        )
        (good, hits), (bad, alarms) = ((each[0], each[1:]) for each in (hits, alarms))
        found = {"selection rate": (hits + alarms, good + bad)}
        if self.truth is not None:
            found["error rate"] = (good - hits + alarms, good + bad)
            found |= {"true positive rate": (hits, good), "false positive rate": (alarms, bad)}
            found["precision"] = (hits, hits + alarms)
        ratios = {
            name: some / np.where(all_ > 0, all_, nan) for name, (some, all_) in found.items()
        }
        return {"threshold": self.thresholds, **ratios}

    def _arrays(self, rows: Tensor) -> tuple[Array, Any, Array]:
        truth = np.zeros(len(rows), bool) if self.truth is None else self.truth[rows].numpy()
        weights = np.ones(len(rows)) if self.weights is None else self.weights[rows].numpy()
        return self.scores[rows].numpy(), truth, weights

    def _misses(self, rows: Tensor) -> Tensor:
        assert self.truth is not None
        return self.scores[rows] - self.truth[rows].double()

    def _bins(self, rows: Tensor) -> Tensor:
        return (self.scores[rows] * _BINS).long().clamp(max=_BINS - 1)

    def _mean(self, values: Tensor, rows: Tensor) -> Interval:
        return mean_interval(values, None if self.weights is None else self.weights[rows])


def _share_below(points: Array, others: Array, shares: Array) -> Array:
    """The share of `others` that lies below each point. A tie counts half."""
    order = others.argsort()
    below, ranked = np.r_[0, shares[order].cumsum()], others[order]
    ends = (below[ranked.searchsorted(points, "left")], below[ranked.searchsorted(points, "right")])
    return np.asarray((ends[0] + ends[1]) / 2)
