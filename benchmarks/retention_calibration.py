"""Fits the constants of `word-of-mouth` to the ERM column of Chen (2024), Tables 5.3 to 5.5, F1*.

No other policy is run. Under these dynamics the users present are a random sample of their group,
so ERM's accuracies depend on the ratio of the two densities alone. They are tabulated once, and
the mean densities are then followed, with the sampling noise of a group's accuracy averaged out.

Six figures can't fix seven constants. So the fit has many random starts, and the one that is kept
is the medoid of those that match the column about as well as the best.
"""

import numpy as np
import torch
from scipy import optimize, special

from selfhealing._internal.registry.lookup import build
from selfhealing.api.classifier import Classifier
from selfhealing.api.retention import Observation
from selfhealing.harness.retention.population import Population

HORIZON, USERS, STARTS = 50, 1000, 24
COLUMN = {
    "blobs": ({"name": "two-blobs", "angles": [45, -45], "distance": 0}, (1.0, 0.323)),
    "adult": ("adult", (1.0, 0.292)),
    "compas": ("compas", (0.793, 0.271)),
}
SHARES = np.linspace(0.1, 0.9, 17)
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(15)
NAMES = ["log steepness", "stay_low", "join_low", "join_high", *COLUMN]
LOW, HIGH = np.array([[np.log(5), 0.5, 0, 0, 0.5, 0.5, 0.5], [np.log(300), 1, 0.5, 0.5, 1, 1, 1]])
CLOSE = 0.005
"""A fit is as good as the best if its root mean square error is within this of the best's."""


def accuracies(data):
    """(shares, groups) for ERM, with the better-served group first.

    The paper doesn't say which sex starts at 0.6, and only the better-served one can end at 1.
    """
    table = build("dataset", data).table()
    users = Population.drawn(table.train, table.groups, USERS, {}, 0).users
    classifier, erm = Classifier((len(table.columns), 2)), build("policy", "erm")
    weights, found = classifier.initial(), []
    for share in SHARES:
        present = torch.where(users.groups == 0, share, 1 - share)[None]
        weights = erm.retrain(classifier, weights, Observation(users, present, torch.ones(1, 2)))
        right = (classifier.predict(weights, users.features) == users.labels).float()
        found.append([right[users.groups == group].mean().item() for group in (0, 1)])
    found, names = np.array(found), table.groups
    if "majority" not in names and np.diff(found[len(SHARES) // 2]) > 0:
        found, names = found[::-1, ::-1], names[::-1]
    print(f"{names[0]} starts at 0.6; accuracies at that share: {found[10].round(3)}")
    return found


def terminal(constants, tables):
    """(data sets, groups). `stay_high` is 1, since nothing else lets a group end at 1.000."""
    log_steepness, stay_low, join_low, join_high, *thresholds = constants
    densities = np.tile([0.6, 0.4], (len(tables), 1))
    for _ in range(HORIZON):
        shares = zip(densities[:, 0] / densities.sum(1), tables, strict=True)
        mean = np.array([[np.interp(x, SHARES, each) for each in table.T] for x, table in shares])
        noise = np.sqrt(mean * (1 - mean) * (1 / densities - 1).clip(0) / USERS)
        lead = (mean - np.array(thresholds)[:, None])[..., None] + noise[..., None] * NODES
        satisfied = special.expit(np.exp(log_steepness) * lead) @ WEIGHTS / WEIGHTS.sum()
        stay = stay_low + (1 - stay_low) * satisfied
        join = join_low + (join_high - join_low) * satisfied
        densities = stay * densities + join * (1 - densities)
    return densities


def main():
    torch.manual_seed(0)
    tables = [accuracies(data) for data, _ in COLUMN.values()]
    target, random = np.array([ends for _, ends in COLUMN.values()]), np.random.default_rng(0)

    def misses(constants):
        return (terminal(constants, tables) - target).ravel()

    fits = []
    for _ in range(STARTS):
        start = random.uniform(LOW, HIGH)
        start[4:] = [random.uniform(*sorted(table[10])) for table in tables]
        fits.append(optimize.least_squares(misses, start, bounds=(LOW, HIGH), max_nfev=20))
    errors = np.array([np.sqrt(np.mean(fit.fun**2)) for fit in fits])
    good = np.array([fit.x for fit in fits])[errors <= errors.min() + CLOSE]
    scaled = good / (HIGH - LOW)
    kept = good[np.abs(scaled[:, None] - scaled).sum((1, 2)).argmin()]
    print(f"{len(good)} of {STARTS} fits are within {CLOSE} of the best error, {errors.min():.4f}")
    for name, value, each in zip(NAMES, kept, good.T, strict=True):
        print(f"{name}: {value:.4f} (from {each.min():.3f} to {each.max():.3f})")
    print("terminal densities:", terminal(kept, tables).round(3).tolist())


if __name__ == "__main__":
    main()
