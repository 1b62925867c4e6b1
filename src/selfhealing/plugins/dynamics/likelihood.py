"""Maximum likelihood constants of the dynamics from counts, with a parametric bootstrap."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special, stats

from selfhealing.plugins.dynamics.churn import Bernoulli
from selfhealing.plugins.dynamics.log import Array, Counts
from selfhealing.plugins.dynamics.word_of_mouth import WordOfMouth

_EDGE = 1e-9
"""Keeps a chance's logarithm finite."""
_STEEPNESS = (2.0, 1000.0)
"""From nearly a line over all accuracies, to a step within one user in a thousand."""
_STARTS = 20
"""Random starts of the first fit, since the likelihood has local maxima in the threshold."""
_TIE = 0.5
"""Two fits are equally good if their log-likelihoods are this close: one standard error."""
_GROUPS_DIFFER = 0.01
"""The p-value under which groups get constants of their own."""


@dataclass(frozen=True)
class Estimate:
    dynamics: Bernoulli | WordOfMouth
    constants: Array
    """In the form that the optimiser uses."""
    chances: Array
    """What they predict for each count."""
    surprise: float
    """The negative log-likelihood."""


Estimator = Callable[[Counts, np.random.Generator, Estimate | None], Estimate]
"""Fits counts. An earlier estimate, from similar counts, may be given as a hint."""


@dataclass(frozen=True)
class GroupEstimates:
    """One form's constants for the whole log, and for the groups that have their own."""

    shared: Estimate
    own: dict[int, Estimate]
    """By the group's number. It is empty if the log shows no difference."""

    def joined(self, counts: Counts) -> Estimate:
        """Give them as one estimate, with all of their constants, for the whole of `counts`."""
        if not self.own:
            return self.shared
        chances, groups = self.shared.chances.copy(), len(counts.groups)
        for number, estimate in self.own.items():
            chances[:, number::groups] = estimate.chances
        constants = np.concatenate([estimate.constants for estimate in self.own.values()])
        return Estimate(self.shared.dynamics, constants, chances, _surprise(counts, chances))

    def criterion(self, counts: Counts) -> float:
        """Give half of the Bayesian information criterion."""
        joined = self.joined(counts)
        return joined.surprise + float(np.log(counts.trials.sum())) / 2 * len(joined.constants)


def by_groups(estimator: Estimator, counts: Counts, random: np.random.Generator) -> GroupEstimates:
    """Fit the whole log and each group, and keep the groups' constants if they differ."""
    shared = estimator(counts, random, None)
    parts = {number: counts.of_group(number) for number in range(len(counts.groups))}
    fittable = {number: part for number, part in parts.items() if part.trials.any(1).all()}
    if len(parts) < 2 or not fittable:
        return GroupEstimates(shared, {})
    own = {number: estimator(part, random, None) for number, part in fittable.items()}
    joined = GroupEstimates(shared, own).joined(counts)
    statistic = 2 * (shared.surprise - joined.surprise) / dispersion(counts, joined)
    freedom = len(shared.constants) * min(len(own), len(parts) - 1)
    return GroupEstimates(shared, own if stats.chi2.sf(statistic, freedom) < _GROUPS_DIFFER else {})


def _surprise(counts: Counts, chances: Array) -> float:
    chances, failures = chances.clip(_EDGE, 1 - _EDGE), counts.trials - counts.successes
    return -float((counts.successes * np.log(chances) + failures * np.log1p(-chances)).sum())


def bernoulli(counts: Counts, random: np.random.Generator, hint: Estimate | None) -> Estimate:
    shares = counts.successes.sum(1) / counts.trials.sum(1)
    chances = np.broadcast_to(shares[:, None], counts.trials.shape)
    dynamics = Bernoulli(stay_right=shares[0], stay_wrong=shares[1], comeback=shares[2])
    return Estimate(dynamics, shares, chances, _surprise(counts, chances))


def word_of_mouth(counts: Counts, random: np.random.Generator, hint: Estimate | None) -> Estimate:
    """A random start wins ties with the hint, so a constant that the log leaves open varies."""
    low, high = np.array([(0, 1), np.log(_STEEPNESS), *[(0, 1)] * 4]).T
    total = counts.trials.sum() ** 0.5

    def predicted(constants: Array) -> tuple[Array, Array, Array]:
        lead = np.exp(constants[1]) * (counts.accuracy - constants[0])
        lows, highs = constants[[2, 2, 4], None], constants[[3, 3, 5], None]
        return lows + (highs - lows) * special.expit(lead), lead, highs - lows

    def objective(constants: Array) -> tuple[float, Array]:
        chances, lead, spans = predicted(constants)
        chances, satisfied = chances.clip(_EDGE, 1 - _EDGE), special.expit(lead)
        slope = (counts.trials * chances - counts.successes) / (chances * (1 - chances))
        by_lead = (slope * spans).sum(0) * satisfied * (1 - satisfied)
        ends = np.stack([1 - satisfied, satisfied])
        shape = [-np.exp(constants[1]) * by_lead.sum(), by_lead @ lead]
        gradient = np.concatenate([shape, ends @ slope[:2].sum(0), ends @ slope[2]])
        return _surprise(counts, chances) / total, gradient / total

    def descended(start: Array) -> Estimate:
        bounds = optimize.Bounds(low + 1e-6, high - 1e-6)
        found = optimize.minimize(objective, start, jac=True, bounds=bounds, tol=1e-10).x
        threshold, log_steepness, stay_low, stay_high, join_low, join_high = found.tolist()
        dynamics = WordOfMouth(
            threshold=threshold,
            steepness=np.exp(log_steepness),
            stay_low=stay_low,
            stay_high=stay_high,
            join_low=join_low,
            join_high=join_high,
        )
        chances = predicted(found)[0]
        return Estimate(dynamics, found, chances, _surprise(counts, chances))

    def from_anywhere() -> Estimate:
        start = random.uniform(low, high, len(low))
        start[0] = random.choice(counts.accuracy)
        return descended(start)

    if hint is None:
        return min((from_anywhere() for _ in range(_STARTS)), key=lambda each: each.surprise)
    near, far = descended(hint.constants), from_anywhere()
    return far if far.surprise < near.surprise + _TIE else near


def dispersion(counts: Counts, fit: Estimate) -> float:
    """Pearson's χ² over its degrees of freedom, and at least 1. Near 1, the form explains the log.

    Counts that expect fewer than five of either outcome are left out, as is usual for that test.
    """
    expected = counts.trials * fit.chances
    usable = np.minimum(expected, counts.trials - expected) >= 5
    squares = (counts.successes - expected)[usable] ** 2 / (expected * (1 - fit.chances))[usable]
    return max(1.0, float(squares.sum()) / max(1, len(squares) - len(fit.constants)))


def resampled(counts: Counts, fit: Estimate, random: np.random.Generator) -> Counts:
    """Counts drawn from the fit. Thinning the trials by the dispersion widens the intervals."""
    trials = np.ceil(counts.trials / dispersion(counts, fit))
    successes = random.binomial(trials.astype(int), fit.chances.clip(0, 1)).astype(float)
    return replace(counts, successes=successes, trials=trials)
