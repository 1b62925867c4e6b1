"""A regressor's worst error on each sample, beyond whether it passes the tolerance."""

from dataclasses import replace

from selfhealing.harness.evaluation.settings import Effort
from selfhealing.harness.modalities.tensors.default_suite import Suite

_MOST_ROUNDS, _WORTH_REPEATING = 5, 0.01


def raise_errors(suite: Suite) -> None:
    """Attack each sample again with its error so far as the tolerance, while that error grows."""
    judge, rows = suite.judge, suite.judge.everyone
    effort: Effort = "standard" if suite.effort == "thorough" else "quick"
    for _ in range(_MOST_ROUNDS):
        if not len(rows := rows[judge.margins[rows].isfinite()]):
            return
        labels, before = judge.labels[rows], judge.margins[rows]
        labels[:, -1] = (labels[:, -1] + before) * (1 + 1e-4)
        own = judge.apart(rows, labels)
        replace(suite, judge=own, region=suite.region[rows], effort=effort).run()
        judge.submit("largest error", rows, own.points)
        rows = rows[judge.margins[rows] - before > _WORTH_REPEATING * labels[:, -1]]
