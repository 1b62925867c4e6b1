"""On linear classifiers, robust accuracy has a closed form."""

import pytest
import torch
from scipy import stats
from torch import nn

import selfhealing as sh

DUAL = {"linf": 1, "l2": 2, "l1": torch.inf}
EPS = {"linf": 0.012, "l2": 0.045, "l1": 0.09}


def problem(outputs, projected):
    """200 samples, a model, and each sample's exact distance to the boundary in every norm."""
    x = 0.5 + (torch.rand(200, 20) - 0.5) * torch.linspace(0.1, 0.7, 20)
    model = nn.Linear(20, outputs)
    model.bias.data = -model.weight.data @ torch.full((20,), 0.5)
    if projected:
        embedding = {"name": "pca", "rank": 8}
        model = sh.heal(model, x, embedding=embedding, controller={"name": "greedy", "c": 0})
    weight = torch.autograd.functional.jacobian(lambda z: model(z[None])[0], x[0])
    scores = model(x).detach()
    if outputs == 1:
        weight, scores = torch.cat([0 * weight, weight]), torch.cat([0 * scores, scores], 1)
    y = scores.argmax(1)

    def distances(norm):
        slopes = torch.linalg.vector_norm(weight[y][:, None] - weight, DUAL[norm], dim=2)
        return ((scores.amax(1, keepdim=True) - scores) / slopes).nan_to_num(torch.inf).amin(1)

    return model, (x, y), distances


@pytest.mark.parametrize(
    ("outputs", "projected"),
    [
        (1, False),
        (10, True),
        *(pytest.param(outputs, False, marks=pytest.mark.slow) for outputs in (2, 3, 10)),
        *(pytest.param(outputs, True, marks=pytest.mark.slow) for outputs in (1, 2, 3)),
    ],
)
@pytest.mark.parametrize("norm", DUAL)
def test_the_default_suite_finds_the_closed_form(norm, outputs, projected):
    model, data, distances = problem(outputs, projected)
    expected = distances(norm) > EPS[norm]
    result = sh.evaluate(model, data, norm=norm, eps=EPS[norm])
    assert 10 < expected.sum() < 190
    assert (torch.tensor(result.samples["robust"].to_numpy()) != expected).sum() <= 1
    assert not [each for each in result.diagnostics if each.code != "transfer-beats-direct"]


@pytest.mark.parametrize("attack", [{"name": "apgd", "steps": 10}, "fmn"])
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("norm", DUAL)
def test_apgd_and_fmn_find_the_closed_form(norm, outputs, attack):
    model, data, distances = problem(outputs, projected=False)
    result = sh.evaluate(model, data, norm=norm, eps=EPS[norm], attacks=[attack])
    assert abs(200 * result.robust.value - (distances(norm) > EPS[norm]).sum()) <= 1


@pytest.mark.parametrize("norm", DUAL)
def test_the_curve_is_the_exact_distance_to_the_boundary(norm):
    model, data, distances = problem(5, projected=False)
    result = sh.evaluate(model, data, norm=norm, eps=EPS[norm], bounds=None, curve=True)
    found = torch.tensor(result.samples["min_distance"].to_numpy())
    torch.testing.assert_close(found, distances(norm), rtol=0.01, atol=1e-4)
    assert result.curve([0, EPS[norm]]) == [result.clean, result.robust]


def test_a_single_sigmoid_is_read_at_one_half():
    model, data, distances = problem(1, projected=False)
    result = sh.evaluate(nn.Sequential(model, nn.Sigmoid(), nn.Flatten(0)), data, eps=0.012)
    assert result.clean.value == 1
    assert abs(200 * result.robust.value - (distances("linf") > 0.012).sum()) <= 1


def test_a_noisy_model_is_judged_by_its_expected_accuracy():
    linear, data, distances = problem(2, projected=False)

    class Noisy(nn.Module):
        def forward(self, x):
            return linear(x + 0.05 * torch.randn_like(x))

    result = sh.evaluate(Noisy(), data, norm="l2", eps=0.1)
    expected = stats.norm.cdf((distances("l2") - 0.1) / 0.05).mean()
    assert result.robust.value == pytest.approx(expected, abs=0.015)
    assert [each.code for each in result.diagnostics] == ["randomness"]


@pytest.mark.parametrize(
    ("norm", "tail"),
    [
        ("linf", lambda t: (1 - t) / 2),
        ("l2", lambda t: (t.acos() - t * (1 - t**2).sqrt()) / torch.pi),
        ("l1", lambda t: (1 - t) ** 2 / 2),
    ],
)
def test_probabilistic_robustness_is_the_area_of_the_ball_beyond_the_boundary(norm, tail):
    gap = torch.linspace(0.01, 0.99, 50)
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, 0.0]])
    data = torch.stack([gap, gap], 1), torch.ones(50)
    result = sh.evaluate(model, data, norm=norm, eps=1, bounds=None, rho=0.02)
    assert result.samples["error_rate"].to_numpy() == pytest.approx(tail(gap).numpy(), abs=0.07)
    assert result.probabilistic.value == pytest.approx((tail(gap).numpy() <= 0.02).mean(), abs=0.07)
    assert result.robust.value == 0
