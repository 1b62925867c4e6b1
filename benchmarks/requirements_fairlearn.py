"""`sh.train` beside fairlearn's ExponentiatedGradient, with linear models and equal disparity.

    python -m benchmarks.requirements_fairlearn

Both bound |P(ŷ = 1 | group) − P(ŷ = 1)| on the training rows. fairlearn's classifier is random, so
its figures are expectations. COMPAS's Asian and Native American rows (42 in all) count as Other.
"""

import time

import numpy as np
import torch
from fairlearn.reductions import DemographicParity, ExponentiatedGradient
from sklearn.linear_model import LogisticRegression

import selfhealing as sh
from selfhealing.harness.registry import build

CASES = [
    ("compas", "race", 0.05, True),
    ("compas", "race", 0.05, False),
    ("adult", "sex", 0.02, True),
    ("adult", "sex", 0.02, False),
]


def parts(name, group, seen):
    table = build("dataset", {"name": name, "group": group, "group_is_feature": seen}).table()
    return [
        (part.features.numpy(), part.labels.numpy(), part.groups.clamp(max=3).numpy())
        for part in (table.train, table.test)
    ]


def ours(train, test, level, seed=0, **options):
    torch.manual_seed(seed)
    model = torch.nn.Linear(train[0].shape[1], 1)
    requirement = {"name": "rate-disparity", "level": level}
    result = sh.train(model, train, [requirement], held_out=test, seed=seed, **options)
    return lambda x: (model(torch.tensor(x))[:, 0] > 0).double().numpy(), result


def theirs(train, level):
    moment = DemographicParity(difference_bound=level)
    fitted = ExponentiatedGradient(LogisticRegression(max_iter=1000), moment)
    fitted.fit(*train[:2], sensitive_features=train[2])
    return lambda x: sum(w * fitted.predictors_[i].predict(x) for i, w in fitted.weights_.items())


def right(chance_of_one, part):
    return np.where(part[1] == 1, chance_of_one(part[0]), 1 - chance_of_one(part[0]))


def disparity(chance_of_one, part):
    chance, groups = chance_of_one(part[0]), part[2]
    return max(abs(chance[groups == each].mean() - chance.mean()) for each in np.unique(groups))


def timed(work, *arguments):
    start = time.process_time()
    return work(*arguments), time.process_time() - start


def show(case, method, predict, seconds, data, note=""):
    cells = [f"{right(predict, part).mean():.2%} | {disparity(predict, part):.4f}" for part in data]
    print(f"| {case} | {method} | {' | '.join(cells)} | {seconds:.2f} | {note} |", flush=True)


def main():
    torch.set_num_threads(1)
    ours(*parts(*CASES[0][:2], True), 0.05, epochs=1)  # imports are no part of either's time
    print("| data | method | accuracy | disparity | held out | disparity | CPU s | held-out gain |")
    for name, group, level, seen in CASES:
        data = parts(name, group, seen)
        case = f"{name}, {level}, {group} {'seen' if seen else 'unseen'}"
        rival, seconds = timed(theirs, data[0], level)
        show(case, "fairlearn", rival, seconds, data)
        for seed in range(3):
            (predict, result), seconds = timed(ours, *data, level, seed)
            gains = 100 * (right(predict, data[1]) - right(rival, data[1]))
            note = f"{gains.mean():+.2f} ± {1.96 * gains.std() / len(gains) ** 0.5:.2f}"
            show(case, f"ours, seed {seed}", predict, seconds, data, f"{note}. {result.verdict}")


if __name__ == "__main__":
    main()
