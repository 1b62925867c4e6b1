"""How often `met` is false, over draws from a population whose true rates have a closed form.

    python -m benchmarks.requirements_guarantee [--draws 200]

In each group the features are Gaussian, so a linear model's rate of positives is a normal tail.
"""

import argparse
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from sklearn.ensemble import HistGradientBoostingClassifier

import selfhealing as sh
from benchmarks.measure import header, row


@dataclass(frozen=True)
class Population:
    shares: tuple[float, ...]
    shifts: tuple[float, ...]
    """Of the first two of five features. The label depends on the first and the third."""

    @property
    def means(self):
        return np.outer(self.shifts, [1, 1, 0, 0, 0])

    def draw(self, rows, seed):
        random = np.random.default_rng(seed)
        groups = random.choice(len(self.shares), rows, p=self.shares)
        x = random.normal(size=(rows, 5)) + self.means[groups]
        return x, (x[:, 0] + x[:, 2] + random.normal(size=rows) > 0.3).astype(int), groups

    def disparities(self, model):
        """Each group's true rate less everyone's, for a fitted linear estimator."""
        logits = special.logit(model.predict_proba(np.vstack([np.zeros(5), np.eye(5)]))[:, 1])
        bias, weights = logits[0], logits[1:] - logits[0]
        rates = special.ndtr((self.means @ weights + bias) / np.linalg.norm(weights))
        return rates - rates @ self.shares

    def sampled_disparities(self, model, rows=100_000):
        """The same for any model, from so many rows of each group that the error is 0.002."""
        noise = np.random.default_rng(10**6).normal(size=(rows, 5))
        rates = np.array([model.predict(noise + mean).mean() for mean in self.means])
        return rates - rates @ self.shares


TWO = Population((0.5, 0.5), (0, 0.8))
SIX = Population((0.35, 0.25, 0.15, 0.12, 0.08, 0.05), (0, 0.8, 0.3, -0.3, 0.6, 1.0))
UNEQUAL = Population((0.7, 0.3), (0, 0.8))
OVERFITTING = HistGradientBoostingClassifier(
    learning_rate=0.5, max_iter=30, min_samples_leaf=2, early_stopping=False
)
CASES = [
    ("two equal groups", TWO, 4000, 0.05, 0.95),
    ("two equal groups", TWO, 4000, 0.05, None),
    ("two groups, 70:30", UNEQUAL, 4000, 0.05, 0.95),
    ("six groups, 35% to 5%", SIX, 4000, 0.05, 0.95),
    ("six groups, 35% to 5%", SIX, 4000, 0.12, 0.95),
    ("70:30, a booster that overfits", UNEQUAL, 4000, 0.05, 0.95),
]


def trial(population, rows, level, confidence, seed, estimator=None):
    """Whether it says met, whether falsely, whether the level is truly broken, and accuracy."""
    x, y, groups = population.draw(rows, seed)
    wanted = [{"name": "demographic-parity", "level": level}]
    model = sh.ConstrainedClassifier(
        wanted, estimator=estimator, confidence=confidence, random_state=seed
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        result = model.fit(x, y, sensitive_features=groups).result_
    true = population.disparities if estimator is None else population.sampled_disparities
    broken = np.abs(true(model)).max() > level
    accuracy = model.score(*population.draw(20_000, 10**6)[:2])
    return result.met, result.met and broken, broken, accuracy


def at_the_boundary(shares, rows, level, seed):
    """Whether an audit says met, where the largest group is truly a hair over the level."""
    random = np.random.default_rng(seed)
    groups = random.choice(len(shares), rows, p=shares)
    said = random.random(rows) < 0.35 + (groups == 0) * 1.0001 * level / (1 - shares[0])
    wanted = [{"name": "demographic-parity", "level": level}]
    return sh.audit(None, said, groups, wanted, independent=True).met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--cases", type=int, nargs="*", default=range(len(CASES)))
    parser.add_argument("--first-seed", type=int, default=0)
    given = parser.parse_args()
    torch.set_num_threads(1)
    counted = "says met", "falsely", "truly over the level"
    header("population", "level", "confidence", *counted, "accuracy %")
    for name, *case in (CASES[at] for at in given.cases):
        seeds = range(given.first_seed, given.first_seed + given.draws)
        estimator = OVERFITTING if "booster" in name else None
        found = np.array([trial(*case, seed, estimator) for seed in seeds])
        counts = found[:, :3].sum(0).astype(int)
        row(name, *case[2:], *counts, f"{100 * found[:, 3].mean():.1f}")
    for shares, rows in ((TWO.shares, 2000), (SIX.shares, 40_000)):
        draws = 5 * given.draws
        false = sum(at_the_boundary(shares, rows, 0.05, seed) for seed in range(draws))
        print(f"{len(shares)} groups, {rows} rows, just over the level: met in {false} of {draws}")


if __name__ == "__main__":
    main()
