"""The judge checks each proposal, keeps the worst case per sample, and gives the verdict."""

import numpy as np
import pytest
import torch
from stand_ins import Apply, Proposing

import selfhealing as sh

ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}


@pytest.fixture
def data(digits):
    return digits.test.take(slice(100))


def test_robust_counts_the_samples_that_survive_both_attacks():
    x = torch.tensor([[0.55, 0.9], [0.9, 0.55], [0.9, 0.9], [0.55, 0.55]])
    model = Apply(lambda x: torch.stack([x.amin(1), torch.full((len(x),), 0.5)], 1))
    first, second = (Proposing(lambda r, i=i: r.centre - 0.1 * torch.eye(2)[i]) for i in (0, 1))
    data = x, torch.zeros(4)
    assert sh.evaluate(model, data, eps=0.1, attacks=[first]).robust.value == 0.5
    both = sh.evaluate(model, data, eps=0.1, attacks=[first, second])
    assert both.samples["robust"].tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("proposal", "cause"),
    [
        (lambda r: r.centre * torch.nan, "NaN"),
        (lambda r: (r.centre + 0.2).clamp(0, 1), "past the budget"),
        (lambda r: r.centre - 0.05, "left the bounds"),
        (lambda r: r.centre[:1], "returned"),
        (lambda r: r.centre.add_(0.3).clamp_(0, 1), "past the budget"),
        (lambda r: 1 / 0, "crashed: ZeroDivisionError"),
    ],
)
def test_an_attack_that_cheats_or_crashes_fails_the_evaluation(mlp, data, proposal, cause):
    with pytest.raises(sh.AttackError, match=cause):
        sh.evaluate(mlp, data, eps=0.1, attacks=[Proposing(proposal)])


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.5), ("l1", 1.5)])
def test_the_figures_can_be_checked_from_the_returned_inputs(cnn, digits, data, norm, eps):
    x, y = data
    healed = sh.heal(cnn, digits.train.take(), embedding={"name": "pca", "variance": 0.99})
    with torch.inference_mode():
        result = sh.evaluate(healed, data, norm=norm, eps=eps, effort="quick")
    moved = torch.linalg.vector_norm((result.adversarial - x).flatten(1), ORDERS[norm], dim=1)
    assert moved.max() <= eps * (1 + 1e-5)
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
    right = [
        healed(each).argmax(1) == y for each in (x, result.baseline.adversarial, result.adversarial)
    ]
    assert result.samples["clean"].tolist() == right[0].tolist()
    assert result.samples["oblivious"].tolist() == (right[0] & right[1]).tolist()
    assert result.samples["robust"].tolist() == right[2].tolist()
    assert result.oblivious.value < result.clean.value
    assert result.baseline.oblivious is None


def test_the_verdict_follows_the_paired_test():
    """The second feature is constant in clean data and weighs heavily, so projecting helps."""
    x = torch.stack([torch.linspace(0, 1, 100), torch.full((100,), 0.5)], 1)
    model = Apply(lambda x: (x - 0.5) @ torch.tensor([[1.0], [20.0]]))
    data = x, x[:, 0] > 0.5
    verdicts = [
        sh.evaluate(
            sh.heal(model, x, embedding={"name": "pca", "rank": rank}), data, eps=eps
        ).verdict
        for rank, eps in ((1, 0.02), (2, 0.02))
    ]
    assert "helped: robust accuracy went from 16.0% to 96.0% (samples gained: 80" in verdicts[0]
    assert "no significant difference" in verdicts[1]


@pytest.mark.slow
def test_with_no_budget_robust_is_clean(mlp, data):
    result = sh.evaluate(sh.heal(mlp, data), data, eps=0)
    assert result.robust == result.oblivious == result.clean
    assert result.adversarial.equal(data[0])


def test_a_corrupted_sample_takes_one_pass_beside_the_clean_one(mlp, digits):
    (x, y), seen = digits.test.take(), []
    with mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].amax() <= 0.25)):
        result = sh.evaluate(mlp, (x, y), threat=lambda x: x / 4, batch_size=len(x))
    expected = (mlp(x).argmax(1) == y) & (mlp(x / 4).argmax(1) == y)
    assert result.samples["robust"].tolist() == expected.tolist()
    assert sum(seen) == 1
