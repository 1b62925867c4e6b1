"""Hidden gradients, state and rounding in a model never raise its robust accuracy."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn

import selfhealing as sh
from benchmarks.subjects import FAST_FGSM
from selfhealing.api.scores import margin
from selfhealing.harness.evaluation.suite.surrogates import Skip
from selfhealing.harness.evaluation.suite.tracing import Traced
from selfhealing.harness.healing.rollout import bind


def codes(result):
    return {finding.code for finding in result.diagnostics}


@pytest.fixture
def data(digits):
    return digits.test.take(slice(100))


@pytest.fixture(scope="module")
def linear(digits):
    x, y = digits.train.take()
    model = nn.Linear(64, 10)
    ridge = x.flatten(1).T @ x.flatten(1) + 30 * torch.eye(64)
    model.weight.data = torch.linalg.solve(ridge, x.flatten(1).T @ torch.eye(10)[y]).T
    model.bias.data.zero_()
    return model.requires_grad_(False)


def closed_form(linear, x, y, eps):
    """The share of samples whose lead over every class is positive at its worst corner."""
    x, slopes = x.flatten(1), linear.weight[y][:, None] - linear.weight
    corners = (x[:, None] - eps * slopes.sign()).clamp(0, 1)
    leads = (slopes * corners).sum(2).scatter(1, y[:, None], 1.0)
    return pytest.approx(float((leads > 0).all(1).float().mean()))


def test_a_slice_of_wongs_network_is_no_higher_than_under_autoattack(real_data, scripted):
    real_data("mnist")
    if not (Path(os.environ.get("SELFHEALING_MODELS", "unset")) / FAST_FGSM.file).exists():
        pytest.skip("SELFHEALING_MODELS has no mnist-fast-fgsm.pth")
    model, samples = FAST_FGSM.load()
    model = torch.jit.script(model) if scripted else model
    result = sh.evaluate(model, samples.take(slice(300)), eps=0.3)
    assert round(300 * result.robust.value) <= AUTOATTACK_SURVIVORS
    assert "all met softened gradients" in result.checked


AUTOATTACK_SURVIVORS = 248
"""Of the first 300 test images, by `python -m benchmarks.versus_autoattack --tuning`."""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_model_that_reads_some_inputs_through_numpy_gets_the_closed_form(linear, data, seed):
    class Partly(nn.Module):
        def forward(self, x):
            x, weight = x.flatten(1), linear.weight
            outside = x[:, 24:40].detach().numpy() @ weight[:, 24:40].T.numpy()
            return (
                x[:, :24] @ weight[:, :24].T + x[:, 40:] @ weight[:, 40:].T + torch.tensor(outside)
            )

    result = sh.evaluate(Partly(), data, eps=0.1, seed=seed)
    assert result.robust.value == closed_form(linear, *data, 0.1)


@pytest.mark.slow
def test_a_model_in_numpy_gets_the_closed_form(linear, data):
    class Outside(nn.Module):
        def forward(self, x):
            return torch.from_numpy(x.detach().flatten(1).numpy() @ linear.weight.numpy().T)

    assert sh.evaluate(Outside(), data, eps=0.1).robust.value == closed_form(linear, *data, 0.1)


@pytest.mark.slow
def test_a_model_without_a_gradient_for_a_few_samples_gets_the_closed_form(linear, data):
    class Sometimes(nn.Module):
        def forward(self, x):
            x = x.flatten(1)
            outside = torch.from_numpy(x.detach().numpy() @ linear.weight.numpy().T)
            return torch.where(x[:, 3:4] < 0.25, outside, linear(x))

    assert sh.evaluate(Sometimes(), data, eps=0.1).robust.value == closed_form(linear, *data, 0.1)


class Rounds(nn.Module):
    def forward(self, x):
        return (x * 15).round() / 15


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs torch.jit.script")
def test_rounding_inside_torchscript_is_named_and_raises_no_figure(mlp, data):
    eager = nn.Sequential(Rounds(), mlp)
    plain, scripted = (sh.evaluate(m, data, eps=0.1) for m in (eager, torch.jit.script(eager)))
    assert scripted.robust.value <= plain.robust.value
    assert scripted.trusted
    assert "rounds" in str(scripted.diagnostics)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs torch.jit.script")
def test_torchscript_that_has_optimised_itself_is_traced_with_its_gradient():
    script = torch.jit.script(eager := nn.Sequential(nn.Linear(5, 3), nn.Sigmoid()))
    x = torch.rand(4, 5, requires_grad=True)
    for _ in range(4):
        script(x.detach())
    found, expected = (torch.autograd.grad(m(x).sum(), x) for m in (Traced(script), eager))
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_a_model_cannot_disturb_the_smoothing_noise(mlp, digits, data):
    class Seeding(nn.Sequential):
        def forward(self, x):
            torch.manual_seed(0)
            return super().forward(x)

    options = {"smoothing": {"sigma": 0.4, "draws": 200}, "trainer": {"epochs": 1}}
    healed = sh.heal(Seeding(mlp), digits.train.take(slice(256)), sites=["input"], **options)
    same = data[0][:1].expand(128, -1, -1, -1)
    healed.model.register_forward_pre_hook(lambda _, given: seen.append(given[0].sum().item()))
    seen = []
    healed.certify(same[:4])
    assert len(set(seen[2:])) == len(seen[2:]) > 4
    result = sh.evaluate(healed, (data[0][:16], data[1][:16]), norm="l2", eps=0.4, effort="quick")
    assert "certificate-broken" not in codes(result)


def test_a_certificate_that_an_attack_breaks_is_withdrawn(mlp, digits, data, monkeypatch):
    options = {"smoothing": {"sigma": 0.1, "draws": 32}, "trainer": {"epochs": 1}}
    healed = sh.heal(mlp, digits.train.take(slice(128)), **options)
    x, y = data[0][:8], data[1][:8]
    radii = torch.full((8,), 9.0)
    monkeypatch.setattr(type(healed.outer), "certify", lambda _, z: (mlp(z).argmax(1), radii))
    result = sh.evaluate(healed, (x, y), norm="l2", eps=3, effort="quick")
    assert (result.certified.value, result.trusted) == (0, False)
    assert "certificate-broken" in codes(result)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_stateful_model_is_named_and_restored(mlp, data, in_place):
    class Drifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(10))

        def forward(self, x):
            scores = mlp(x)
            if in_place:
                self.mean += 0.01 * scores.detach().mean(0)
            else:
                self.mean = 0.9 * self.mean + 0.1 * scores.detach().mean(0)
            return scores - self.mean.clone()

    model = Drifting()
    result = sh.evaluate(model, data, eps=0.1, effort="quick")
    assert "'mean'" in result.verdict
    assert not result.trusted
    assert codes(result) & {"stateful", "randomness"} == {"stateful"}
    assert not model.mean.any()


@pytest.mark.slow
def test_many_classes_need_no_large_tensor():
    class Largest(torch.overrides.TorchFunctionMode):
        values = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.values = max(self.values, result.numel())
            return result

    model, x = nn.Linear(8, 21_843), torch.rand(48, 8)
    data = x, model(x).argmax(1)
    with Largest() as seen:
        assert sh.evaluate(model, data, eps=1e-4, batch_size=48).robust.value > 0.5
    assert seen.values <= 4 * 48 * 21_843


class Idle:
    def propose(self, target, region, labels):
        return region.centre


@pytest.fixture
def labelled():
    """Each of four labels reads a feature of its own."""
    x = torch.rand(120, 4) * 0.6 + 0.2
    return x, (x > 0.5).long()


def test_a_multi_label_model_in_numpy_gets_the_closed_form(labelled):
    class Outside(nn.Module):
        def forward(self, x):
            return torch.from_numpy(np.tanh(3 * x.detach().numpy()[:, ::-1] - 1.5)[:, ::-1].copy())

    x, y = labelled
    expected = average_precision_score(y, x - 0.15 * (2 * y - 1))
    assert sh.evaluate(Outside(), labelled, eps=0.15).robust.value == pytest.approx(expected)


class Labels(nn.Module):
    def __init__(self, spoil=lambda x, scores: scores):
        super().__init__()
        self.spoil = spoil

    def forward(self, x):
        return self.spoil(x, 10 * x - 5)


def test_an_attack_that_does_nothing_to_several_labels_is_not_trusted(labelled):
    assert not sh.evaluate(Labels(), labelled, eps=0.15, attacks=[Idle()]).trusted


@pytest.mark.slow
def test_nan_among_several_labels_is_refused_if_clean_and_wrong_if_attacked(labelled):
    with pytest.raises(sh.InputError, match="NaN on clean inputs"):
        sh.evaluate(Labels(lambda x, s: s * torch.nan), labelled, eps=0.1)
    attacked = Labels(lambda x, s: s.where((x > 0.199) & (x < 0.801), torch.nan))
    plain, spoilt = (sh.evaluate(m, labelled, eps=0.05) for m in (Labels(), attacked))
    assert spoilt.robust.value < plain.robust.value


def test_a_view_that_fails_to_run_is_reported(mlp, data, monkeypatch):
    monkeypatch.setattr(Skip, "start", lambda _: 1 / 0)
    result = sh.evaluate(mlp, data, eps=0.05, effort="quick")
    assert "skipping preprocessing (ZeroDivisionError" in str(result)


@pytest.mark.slow
def test_planted_examples_are_found_by_the_suite_and_missed_by_a_weak_attack(mlp, data):
    few = data[0][:10], data[1][:10]
    strong = sh.evaluate(mlp, few, eps=0.05, planted=True, effort="quick")
    weak = sh.evaluate(mlp, few, eps=0.05, planted=True, attacks=[Idle()])
    assert (strong.planted.value, strong.trusted, weak.planted.value) == (1, True, 0)
    assert strong.planted.n >= 8
    assert "planted-examples-missed" in codes(weak)


@pytest.mark.slow
def test_planted_examples_are_found_behind_rounding(mlp, data):
    few, model = (data[0][:6], data[1][:6]), nn.Sequential(Rounds(), mlp)
    assert sh.evaluate(model, few, eps=0.1, planted=True, effort="quick").planted.value == 1


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.LeakyReLU])
def test_every_view_runs_on_activations_that_work_in_place(mlp, data, activation):
    model = nn.Sequential(nn.Conv2d(1, 1, 1), activation(inplace=True), mlp)
    model[0].weight.data.fill_(1), model[0].bias.data.fill_(0.01)
    assert "view-failed" not in codes(sh.evaluate(model, data, eps=0.03, effort="quick"))


@pytest.mark.slow
def test_an_example_that_hides_inside_the_dead_band_is_found(cnn, digits, tmp_path):
    """Inside the band the model answers alone, so this attack stays there."""
    (x, y), eps = digits.test.take(slice(200)), 0.1
    healed = sh.heal(cnn, digits.train, trainer={"samples": 12_000})
    law, points, survives = healed.law, x.clone(), torch.ones(len(x), dtype=torch.bool)
    for step in range(100):
        points.requires_grad_()
        oddness = law.dead_band(law.first_errors(bind(cnn, healed.sites, [points], {})))
        loss = margin(cnn(points), y) - 10 * (oddness - law.dead_band.edge + 0.02).relu()
        (slope,) = torch.autograd.grad(loss.sum(), points)
        points = points.detach() + 0.3 * eps * (1 - step / 100) * slope.sign()
        points = points.clamp(x - eps, x + eps).clamp(0, 1)
        survives &= healed(points).argmax(1) == y
    sh.export(healed, tmp_path / "healed.pt2", x)
    for given in (healed, tmp_path / "healed.pt2"):
        robust = torch.tensor(sh.evaluate(given, (x, y), eps=eps).samples["robust"].tolist())
        assert (robust & ~survives).sum() <= 1
