"""An estimate of a classifier's accuracy on a stream, without its labels.

The probabilities are calibrated by a temperature on the clean labels. With no alarm, the estimate
is the clean accuracy, moved by the change in their confidence.

Damage makes a model favour some classes, and surely too. So under an alarm, each class's logit is
shifted until the classes have their clean shares again, which is optimal transport with entropy,
as COT and COTT (Lu et al., 2023) use it without. The estimate is the mean probability that is then
left on the model's own answers, on a scale that gives clean data its measured accuracy. It assumes
that the true shares haven't changed. If they have, it is too low. Where a fault has been named,
the probabilities come from the inputs with that fault undone, which needs no such assumption.

The interval is no theorem, since no such estimate can have one. It widens with the estimated loss,
by a share that was set on damage other than the benchmarks'. Late labels update it by Bayes' rule,
from a prior with heavy tails, so that enough of them overrule it.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import optimize, stats
from torch import Tensor
from torch.nn import functional

from selfhealing._internal.monitoring.balance import balanced_confidence
from selfhealing.harness.core.stats import CONFIDENCE, Share

FEWEST_SAMPLES = 16
SIZES = (16, 32, 64, 128, 256, 512)
"""The numbers of samples at which the scale is measured."""
_SOFTER = 1.3
"""Under damage a model is overconfident by about this further temperature."""
_Z = float(stats.norm.ppf((1 + CONFIDENCE) / 2))
_LEAST_ERROR, _ERROR_OF_LOSS = 0.02, 0.3
"""The method's own error is up to the first, and the second's share of the estimated loss."""
_FREEDOM, _GRID = 3, np.linspace(0, 1, 2001)


@dataclass(frozen=True)
class Estimator:
    """What the clean labels show. It holds no sample."""

    temperature: float
    accuracy: float
    count: int
    confidence: float
    spread: float
    """The usual deviation of a sample's logits."""
    shares: list[float]
    balanced: list[float]
    """The clean value of `balanced_confidence` on each of `SIZES` samples."""

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor) -> "Estimator":
        def loss(log_temperature: float) -> float:
            # Smoothing keeps the temperature finite where the model makes no error.
            softened = logits / float(np.exp(log_temperature))
            return float(
                functional.cross_entropy(softened, labels, label_smoothing=1 / len(labels))
            )

        best = optimize.minimize_scalar(loss, bounds=(-5, 5), method="bounded")
        temperature = float(np.exp(best.x))
        shares = (labels.bincount(minlength=logits.shape[1]) + 1e-3) / len(labels)
        softer = logits[torch.randperm(len(logits))] / (_SOFTER * temperature)
        balanced = []
        for size in (min(size, len(labels)) for size in SIZES):
            parts = softer[: len(softer) // size * size].view(-1, size, logits.shape[1])
            balanced.append(float(balanced_confidence(parts, shares).mean()))
        accuracy = float(logits.argmax(1).eq(labels).double().mean())
        confidence = float((logits / temperature).softmax(1).amax(1).mean())
        return cls(
            temperature,
            accuracy,
            len(labels),
            confidence,
            float(logits.std(1).mean()),
            shares.tolist(),
            balanced,
        )

    def estimate(self, logits: Tensor, is_damaged: bool, mix_changed: bool) -> Share:
        count = len(logits)
        if is_damaged:  # inputs on a larger scale make a model surer, and no better
            logits = logits * min(1.0, self.spread / (float(logits.std(1).mean()) + 1e-30))
        confidence = float((logits / self.temperature).softmax(1).amax(1).mean())
        value = by_confidence = self.accuracy + confidence - self.confidence
        if is_damaged:
            softer, shares = logits[None] / (_SOFTER * self.temperature), torch.tensor(self.shares)
            balanced = float(balanced_confidence(softer, shares).mean())
            clean = float(np.interp(np.log(count), np.log(SIZES), self.balanced))
            chance = min(float(shares.square().sum()), self.accuracy / 2, clean / 2)
            value = chance + (balanced - chance) * (self.accuracy - chance) / (clean - chance)
        estimate = self._interval(value, count, _ERROR_OF_LOSS * abs(self.accuracy - value))
        if mix_changed:
            return replace(estimate, high=max(estimate.high, min(1.0, by_confidence)))
        return estimate

    def by_inverse(self, answers: Tensor, undone: Tensor) -> Share:
        """Return the accuracy of `answers` under a fault, by the logits with that `undone`."""
        chances = (undone / self.temperature).softmax(1).gather(1, answers[:, None])
        return self._interval(
            float(chances.mean()) * self.accuracy / self.confidence, len(answers), 0
        )

    def _interval(self, value: float, count: int, error: float) -> Share:
        value = min(1.0, max(0.0, value))
        variance = max(value * (1 - value), self.accuracy * (1 - self.accuracy), 0.02)
        by_chance = _Z * (variance / count + variance / self.count) ** 0.5
        width = float(np.hypot(by_chance, _LEAST_ERROR + error))
        return Share(value, max(0.0, value - width), min(1.0, value + width), count)


def with_labels(prior: Share | None, right: int, labelled: int) -> Share | None:
    """Return the estimate once `right` of `labelled` late labels have agreed with the model."""
    if not labelled:
        return prior
    if prior is None:
        return Share.of(torch.arange(labelled) < right)
    scale = (prior.high - prior.low) / 2 / stats.t.ppf((1 + CONFIDENCE) / 2, _FREEDOM)
    log_density = stats.t.logpdf(_GRID, _FREEDOM, prior.value, max(scale, 1e-3))
    log_density = log_density + stats.binom.logpmf(right, labelled, _GRID)
    below = np.exp(log_density - log_density.max()).cumsum()
    tail = (1 - CONFIDENCE) / 2
    low, value, high = _GRID[below.searchsorted(below[-1] * np.array([tail, 0.5, 1 - tail]))]
    return Share(float(value), float(low), float(high), max(prior.n, labelled))
