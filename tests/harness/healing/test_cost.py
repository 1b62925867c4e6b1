"""The bound on what healing costs, against the exact distribution of the counts."""

import numpy as np
import pytest
import torch
from scipy import stats

from selfhealing.api.cost import Allowance, CleanCost, upper_confidence_bound


def changes(spoiled, mended, unchanged):
    counts = torch.tensor([spoiled, mended, unchanged])
    return torch.tensor([1.0, -1, 0]).repeat_interleave(counts)


@pytest.mark.parametrize("risk", [0.05, 0.01])
@pytest.mark.parametrize("n", [10, 54, 200])
@pytest.mark.parametrize(("spoiled", "mended"), [(0.05, 0), (0.03, 0.01), (0.1, 0.05), (0.02, 0.1)])
def test_the_bound_holds_as_often_as_it_says_at_any_size(n, spoiled, mended, risk):
    """Summed exactly. Outcomes that are all but impossible count as misses."""
    counts = np.array([(a, b, n - a - b) for a in range(n + 1) for b in range(n + 1 - a)])
    chances = stats.multinomial.pmf(counts, n, [spoiled, mended, 1 - spoiled - mended])
    # The bound is above the estimate, so only an estimate below the truth can miss.
    low = (counts[:, 0] - counts[:, 1]) / n < spoiled - mended
    likely = chances > 2e-5
    missed = chances[low & ~likely].sum()
    for row, chance in zip(counts[low & likely], chances[low & likely], strict=True):
        missed += chance * (upper_confidence_bound(changes(*row), risk) < spoiled - mended)
    assert missed <= risk


@pytest.mark.parametrize(("spoiled", "n"), [(0, 54), (12, 2000), (5, 5)])
def test_with_nothing_mended_it_is_clopper_and_pearsons(spoiled, n):
    exact = stats.binomtest(spoiled, n, alternative="less").proportion_ci(0.95).high
    assert upper_confidence_bound(changes(spoiled, 0, n - spoiled)) == pytest.approx(exact)


def test_with_many_changes_it_is_near_the_normal_bound():
    lost = changes(300, 280, 9420)
    normal = float(lost.mean() + 1.645 * lost.std() / 100)
    assert upper_confidence_bound(lost) == pytest.approx(normal, abs=2e-4)


def test_a_gain_on_a_common_class_does_not_pay_for_a_loss_on_a_rare_one():
    lost = torch.cat([changes(0, 30, 1910), changes(20, 0, 40)])
    rows, classes = torch.arange(2000), (torch.arange(2000) >= 1940).long()
    cost = CleanCost(lost, rows, classes, lost)
    assert upper_confidence_bound(lost) < 0.01
    assert not Allowance(0.01).accepts(cost)
    assert "class 1" in Allowance(0.01).objection(cost)
    assert cost.figures()["worst_class_drop"] == pytest.approx(1 / 3)
    assert Allowance(0.01).accepts(cost.where(classes == 0))
