"""Precision and churn as requirements on Adult, which the tutorial names but gives no figures for.

    python -m benchmarks.requirements_rates

The previous model is a linear one on 500 rows. Figures are on the publisher's test rows, which
neither the training nor its verdict sees.
"""

import torch
from sklearn.linear_model import LogisticRegression

import selfhealing as sh
from benchmarks.measure import header, percent, row
from selfhealing._internal.registry.lookup import build
from selfhealing.harness.core.stats import Share

REQUIREMENTS = {
    "none": [],
    "precision at least 0.85": [{"name": "precision", "level": 0.85}],
    "churn at most 0.03": [{"name": "churn", "level": 0.03}],
}


def main():
    table = build("dataset", "adult").table()
    x, y = table.train.features.numpy(), table.train.labels.numpy()
    new, truth = table.test.features.numpy(), table.test.labels
    old = LogisticRegression(max_iter=1000).fit(x[:500], y[:500])
    header("requirement", "accuracy %", "precision %", "churn %")
    for name, requirements in REQUIREMENTS.items():
        previous = {"previous": old.predict(x)} if "churn" in name else {}
        model = sh.ConstrainedClassifier(requirements).fit(x, y, **previous)
        said = torch.tensor(model.predict(new))
        changed = said != torch.tensor(old.predict(new))
        shares = said == truth, truth[said == 1] == 1, changed
        row(name, *(percent(Share.of(each)) for each in shares))


if __name__ == "__main__":
    main()
