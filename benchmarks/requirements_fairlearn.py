"""`ConstrainedClassifier` beside fairlearn's ExponentiatedGradient, over ten splits of 70:30.

    python -m benchmarks.requirements_fairlearn [--splits 10] [--booster]

Both fit linear models or, with --booster, the same HistGradientBoostingClassifier, which
ThresholdOptimizer then gets too. All take raw columns, so times include the encoding, and bound
|P(ŷ = 1 | group) − P(ŷ = 1)|. fairlearn's classifier is random, so its figures are expectations.
COMPAS's Asian and Native American rows (42 in all) count as Other.

Accuracy rises with disparity. The gain at equal disparity is the paired difference in accuracy,
less the difference in disparity times the slope between our two fits that are nearest in disparity.
"""

import argparse
import sys
import time
import warnings
from functools import partial

import numpy as np
import torch
from fairlearn.postprocessing import ThresholdOptimizer
from fairlearn.reductions import DemographicParity, ExponentiatedGradient
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import selfhealing as sh
from benchmarks.measure import header, row
from selfhealing._internal.registry.lookup import build

CASES = [
    ("compas", "race", 0.05, True),
    ("compas", "race", 0.05, False),
    ("adult", "sex", 0.02, True),
    ("adult", "sex", 0.02, False),
]


def table(name):
    source = build("dataset", name)
    frame = source.frame()
    if name == "compas":
        frame["race"] = frame["race"].replace(["Asian", "Native American"], "Other")
    labels = frame.pop(source.label)
    frame = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
    return frame, labels.isin([1, ">50K"]).to_numpy(int)


def ours(x, y, group, seen, level, confidence, **options):
    wanted = [{"name": "demographic-parity", "level": level}]
    model = sh.ConstrainedClassifier(
        wanted, groups=group, group_is_feature=seen, confidence=confidence, **options
    )
    return model.fit(x, y).predict


def theirs(x, y, group, seen, level):
    columns = x if seen else x.drop(columns=group)
    encoder = make_column_transformer(
        (StandardScaler(), list(columns.select_dtypes("number"))),
        (OneHotEncoder(handle_unknown="ignore"), list(columns.select_dtypes(exclude="number"))),
        sparse_threshold=0,
    )
    moment = DemographicParity(difference_bound=level)
    fitted = ExponentiatedGradient(LogisticRegression(max_iter=1000), moment)
    fitted.fit(encoder.fit_transform(x), y, sensitive_features=x[group])

    def chance_of_one(rows):
        features = encoder.transform(rows)
        return sum(w * fitted.predictors_[i].predict(features) for i, w in fitted.weights_.items())

    return chance_of_one


def booster():
    return HistGradientBoostingClassifier(random_state=0)


def reduction(x, y, group, seen, level):
    columns = list(x if seen else x.drop(columns=group))
    fitted = ExponentiatedGradient(booster(), DemographicParity(difference_bound=level))
    fitted.fit(x[columns], y, sensitive_features=x[group])
    return lambda rows: fitted._pmf_predict(rows[columns])[:, 1]


def thresholds(x, y, group, seen, level):
    """It has no level, and aims at equal rates."""
    fitted = ThresholdOptimizer(estimator=booster(), predict_method="predict_proba")
    fitted.fit(x, y, sensitive_features=x[group])
    return lambda rows: fitted._pmf_predict(rows, sensitive_features=rows[group])[:, 1]


def measured(fit, train, test, group, *settings, **options):
    """Held-out accuracy and disparity, the CPU time of fitting, and the share that is selected."""
    start = time.process_time()
    chance_of_one = fit(*train, group, *settings, **options)
    seconds, chance, groups = time.process_time() - start, chance_of_one(test[0]), test[0][group]
    disparity = max(abs(chance[groups == each].mean() - chance.mean()) for each in set(groups))
    return np.where(test[1] == 1, chance, 1 - chance).mean(), disparity, seconds, chance.mean()


def compare(name, group, level, seen, splits, boosted):
    frame, labels = table(name)
    own = partial(ours, estimator=booster() if boosted else None)
    rivals = {"ExponentiatedGradient": (reduction if boosted else theirs, level)}
    factors = [1, 1.5]
    if boosted and seen:
        rivals["ThresholdOptimizer"], factors = (thresholds, 0), [0.2, *factors]
    elif boosted and name == "compas":  # where the reduction ends far over its level
        factors += [2.5]
    curve = {f"ours, confidence=None, {k} × level": (own, k * level, None) for k in factors}
    methods = {**rivals, **curve, "ours": (own, level, 0.95)}
    found = {method: [] for method in methods}
    for seed in range(splits):
        x, new_x, y, new_y = train_test_split(frame, labels, test_size=0.3, random_state=seed)
        for method, (fit, *settings) in methods.items():
            found[method].append(measured(fit, (x, y), (new_x, new_y), group, seen, *settings))
    case = f"{name}, {level}, {group} {'seen' if seen else 'unseen'}"
    gained = {"ours": "", "ours, confidence=None, 1 × level": ""}
    for rival in rivals:
        other, points = np.array(found[rival])[:, :2], [np.array(found[k])[:, :2] for k in curve]
        nearest, second = sorted(points, key=lambda each: abs((each - other)[:, 1].mean()))[:2]
        rise = (second - nearest).mean(0)
        gains = 100 * (nearest - other) @ [1, -rise[0] / rise[1]]
        error = stats.t.ppf(0.975, splits - 1) * stats.sem(gains)
        print(f"{case}: the gain on {rival} is within {error:.2f} points", file=sys.stderr)
        gained[rival] = f"{gains.mean():+.1f}"
    for method, gain in gained.items():
        accuracy, disparity, seconds, selected = np.mean(found[method], 0)
        figures = f"{100 * accuracy:.1f}", f"{disparity:.3f}", f"{100 * selected:.0f}"
        row(case, method.removesuffix(", 1 × level"), *figures, f"{seconds:.1f}", gain)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--booster", action="store_true")
    parser.add_argument("--cases", type=int, nargs="*", default=range(len(CASES)))
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    ours(*table("compas"), "race", True, 0.05, None, epochs=1)  # imports are no part of a time
    figures = "accuracy %", "disparity", "selected %", "CPU s"
    header("data", "method", *figures, "our gain at equal disparity")
    for at in given.cases:
        compare(*CASES[at], given.splits, given.booster)


if __name__ == "__main__":
    main()
