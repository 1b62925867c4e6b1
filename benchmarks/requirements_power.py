"""How often `met` is claimed where the requirement can be met, and how often falsely.

    python -m benchmarks.requirements_power [--draws 20] [--first-seed 0]

Each draw is a random sample of rows. The truth is the model's value on the whole table, or on
200,000 rows of the Gaussian population. A sample of Adult is a twelfth of its table at most. One of
COMPAS is over half, so its truth is partly made of the rows that decided.
"""

import argparse
import warnings
from functools import cache

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import nn

import selfhealing as sh
from benchmarks.measure import header, row
from benchmarks.requirements_fairlearn import table
from benchmarks.requirements_guarantee import UNEQUAL

MODELS = {
    "linear": {},
    "network": {"hidden": (32,)},
    "booster": {"estimator": HistGradientBoostingClassifier(max_iter=30, max_depth=4)},
}
CASES = [
    ("Gaussian", 2000, "demographic-parity", 0.06, "linear"),
    ("Gaussian", 2000, "demographic-parity", 0.06, "network"),
    ("Gaussian", 4000, "equal-opportunity", 0.06, "linear"),
    ("Gaussian", 1000, "recall", 0.9, "linear"),
    ("Gaussian", 1000, "precision", 0.85, "booster"),
    ("Adult", 2000, "demographic-parity", 0.05, "linear"),
    ("Adult", 4000, "demographic-parity", 0.05, "network"),
    ("Adult", 4000, "demographic-parity", 0.05, "booster"),
    ("Adult", 4000, "equalised-odds", 0.15, "linear"),
    ("Adult", 2000, "recall", 0.8, "linear"),
    ("Adult", 4000, "recall", 0.8, "network"),
    ("Adult", 4000, "precision", 0.8, "linear"),
    ("COMPAS", 3000, "demographic-parity", 0.08, "linear"),
    ("COMPAS", 3000, "equal-opportunity", 0.1, "booster"),
    ("COMPAS", 3000, "recall", 0.8, "network"),
    ("Gaussian", 2000, "demographic-parity", 0.06, "torch"),
    ("Gaussian", 1000, "recall", 0.9, "torch"),
    ("Adult", 2000, "demographic-parity", 0.05, "torch"),
    ("Adult", 2000, "recall", 0.8, "torch"),
    ("COMPAS", 3000, "demographic-parity", 0.08, "torch"),
]


@cache
def population(name):
    """Rows with the column `group`, and their labels."""
    if name == "Gaussian":
        x, labels, groups = UNEQUAL.draw(200_000, 10**6)
        return pd.DataFrame(x).add_prefix("x").assign(group=groups), labels
    rows, labels = table(name.lower())
    if name == "Adult":
        return rows.rename(columns={"sex": "group"}), labels
    largest = rows["race"].isin(["African-American", "Caucasian"]).to_numpy()
    return rows[largest].astype({"race": str}).rename(columns={"race": "group"}), labels[largest]


@cache
def features(name):
    table = pd.get_dummies(population(name)[0].drop(columns="group"))
    numbers = table.select_dtypes("number")
    table[numbers.columns] = (numbers - numbers.mean()) / numbers.std()
    return torch.tensor(table.to_numpy(np.float32))


def fitted(name, drawn, wanted, kind, seed):
    """The result on the `drawn` rows, and the model's decisions for the whole population."""
    rows, labels = population(name)
    if kind == "torch":
        x = features(name)
        torch.manual_seed(seed)
        data = x[drawn], labels[drawn], rows["group"].to_numpy()[drawn]
        result = sh.train(nn.Linear(x.shape[1], 2), data, wanted, seed=seed)
        return result, result.model(x).argmax(1).numpy()
    model = sh.ConstrainedClassifier(wanted, groups="group", random_state=seed, **MODELS[kind])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return model.fit(rows.iloc[drawn], labels[drawn]).result_, model.predict(rows)


def trial(name, size, requirement, level, kind, seed):
    """Whether it says met, whether falsely, and the accuracy in the population."""
    rows, labels = population(name)
    drawn = np.random.default_rng(seed).choice(len(rows), size, replace=False)
    wanted = [{"name": requirement, "level": level}]
    result, said = fitted(name, drawn, wanted, kind, seed)
    holds = sh.audit(labels, said, rows["group"], wanted, confidence=None).met
    return result.met, result.met and not holds, (said == labels).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--cases", type=int, nargs="*", default=range(len(CASES)))
    parser.add_argument("--first-seed", type=int, default=0)
    given = parser.parse_args()
    torch.set_num_threads(1)
    header("table", "rows", "requirement", "level", "model", "says met", "falsely", "accuracy %")
    for case in (CASES[at] for at in given.cases):
        seeds = range(given.first_seed, given.first_seed + given.draws)
        met, false, accuracy = np.array([trial(*case, seed) for seed in seeds]).T
        row(*case, int(met.sum()), int(false.sum()), f"{100 * accuracy.mean():.1f}")


if __name__ == "__main__":
    main()
