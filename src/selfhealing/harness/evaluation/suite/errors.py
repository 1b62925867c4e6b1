"""A regressor's worst error on each sample, beyond whether it passes the tolerance."""

from dataclasses import replace

import torch
from torch import Tensor

from selfhealing.harness.evaluation.settings import Effort
from selfhealing.harness.evaluation.suite.default_suite import Suite

_MOST_ROUNDS = 5
_WORTH_REPEATING = 0.01
"""A sample gets another round if its error grew by this share."""
_CORNER_BITS = 11
"""A sample with up to this many free values meets all its corners, and a larger one as many."""
_MOST_VALUES = 2**22
"""The most input values that are tried at once."""


def raise_errors(suite: Suite, rows: Tensor) -> None:
    """Attack `rows` again with the error so far as the tolerance, while that error grows."""
    judge = suite.judge
    effort: Effort = "standard" if suite.effort == "thorough" else "quick"
    if suite.survey.scores_only and suite.chosen is None:
        _try_corners(suite, rows)
    for _ in range(_MOST_ROUNDS):
        if not len(rows := rows[judge.margins[rows].isfinite()]):
            return
        labels, before = judge.labels[rows], judge.margins[rows]
        labels[:, -1] = (labels[:, -1] + before) * (1 + 1e-4)
        stricter = judge.apart(rows, labels)
        replace(suite, judge=stricter, region=suite.region[rows], effort=effort).run()
        judge.submit("largest error", rows, stricter.points)
        rows = rows[judge.margins[rows] - before > _WORTH_REPEATING * labels[:, -1]]


def _try_corners(suite: Suite, rows: Tensor) -> None:
    """Submit the worst of many corners of each sample's region.

    A search by scores climbs one slope, and the larger error may lie on the opposite one.
    """
    judge, region = suite.judge, suite.region
    free = (region.box[0] < region.box[1]).any(0)
    count = min(2 ** min(_CORNER_BITS, int(free.sum())), max(2, _MOST_VALUES // free.numel()))
    signs = torch.randint(2, (count, int(free.sum())))
    bits = min(signs.shape[1], count.bit_length() - 1)
    # The first values count in binary, so that all their corners occur. Any others stay random.
    signs[:, :bits] = torch.arange(count)[:, None] >> torch.arange(bits) & 1
    directions = region.centre.new_zeros(count, *free.shape)
    directions[:, free] = (2 * signs - 1).to(directions)
    for part in rows.split(max(1, _MOST_VALUES // directions.numel())) if len(rows) else ():
        copies = part.repeat_interleave(count)
        corners = region[copies].furthest(torch.cat([directions] * len(part)))
        margins = judge.model.margins(corners, judge.labels[copies]).view(len(part), count)
        worst = margins.argmax(1) + count * torch.arange(len(part), device=part.device)
        judge.submit("corners", part, corners[worst])
