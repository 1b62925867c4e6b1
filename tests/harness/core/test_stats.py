from math import comb

import pytest
import torch
from scipy import stats

from selfhealing.harness.core.stats import Comparison, Share


@pytest.mark.parametrize(("k", "n"), [(0, 1), (0, 50), (7, 20), (499, 500), (500, 500)])
def test_the_interval_is_wilsons(k, n):
    share = Share.of(torch.arange(n) < k)
    expected = stats.binomtest(k, n).proportion_ci(method="wilson")
    assert (share.value, share.n) == (k / n, n)
    assert (share.low, share.high) == pytest.approx((expected.low, expected.high), abs=1e-12)


@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (6, 0), (9, 2), (3, 12), (5, 5)])
def test_mcnemar_is_the_exact_binomial_tail(gained, lost):
    before = torch.tensor([False] * gained + [True] * lost + [True, False] * 10)
    after = torch.tensor([True] * gained + [False] * lost + [True, False] * 10)
    n = gained + lost
    tail = sum(comb(n, k) for k in range(min(gained, lost) + 1)) / 2**n
    assert Comparison.of(before, after) == Comparison(gained, lost, pytest.approx(min(1, 2 * tail)))
