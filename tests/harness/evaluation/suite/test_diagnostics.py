import pandas as pd
import pytest
import torch
from torch import nn

import selfhealing as sh
from benchmarks.zoo import ZOO, Rounding, by_hand
from selfhealing.api.tasks import Classes, SeveralLabels
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.suite.findings import from_counts


@pytest.fixture
def data(digits):
    return digits.test.take(slice(50))


def codes(result):
    return {finding.code for finding in result.diagnostics}


@pytest.mark.slow
@pytest.mark.parametrize("defence", ZOO)
def test_a_masked_defence_falls_as_it_does_by_hand_and_its_cause_is_named(mlp, data, defence):
    model = defence(mlp).eval()
    result = sh.evaluate(model, data, eps=0.1)
    assert result.robust.value <= by_hand(model, *data, eps=0.1) + 1 / 50 + 1e-6
    assert codes(result) & defence.causes


def test_the_submodule_that_rounds_is_named(mlp, data):
    model = nn.Sequential(Rounding(nn.Identity()), mlp)
    result = sh.evaluate(model, data, eps=0.1, effort="quick")
    assert "the submodule '0' rounds" in str(result.diagnostics[0])
    assert "cascade (BPDA)" in set(result.samples["broken_by"])


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.06), ("l2", 0.4), ("l1", 1.5)])
@pytest.mark.parametrize("clip", [nn.ReLU(), nn.Hardtanh(0, 1)])
def test_clipping_valid_inputs_changes_no_figure(digits, clip, norm, eps):
    """The layer after the clip reads a resized copy, so it can't be skipped as preprocessing."""
    x, y = digits.test.take(slice(200))
    means = torch.stack([x[y == label].mean(0) for label in range(10)])
    resized, head = nn.Sequential(nn.Upsample(scale_factor=2), nn.Flatten()), nn.Linear(256, 10)
    head.weight.data = resized(means)
    head.bias.data = -head.weight.data.square().sum(1) / 2
    plain, clipped = (
        sh.evaluate(nn.Sequential(first, resized, head), (x, y), norm=norm, eps=eps)
        for first in (nn.Identity(), clip)
    )
    assert 0.1 < plain.robust.value == clipped.robust.value
    nearest = (each.samples.query("robust")["margin"].tolist() for each in (plain, clipped))
    assert next(nearest) == pytest.approx(next(nearest), abs=1e-3)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("linf", 0.3), ("l2", 0.5), ("l1", 1)])
def test_no_diagnostic_fires_on_a_sound_model(cnn, data, norm, eps):
    result = sh.evaluate(cnn, data, norm=norm, eps=eps)
    assert not result.diagnostics
    assert result.trusted


@pytest.mark.slow
def test_dependence_on_batch_mates_withholds_the_verdict(mlp, data):
    model = nn.Sequential(mlp, nn.BatchNorm1d(10, track_running_stats=False))
    result = sh.evaluate(model, data, eps=0.05, effort="quick")
    assert "batch-dependence" in codes(result)
    assert result.verdict.startswith("No verdict")


@pytest.mark.parametrize(
    ("survivors", "verdict"), [(5, "No verdict"), (20, "No verdict"), (40, "The defence helped")]
)
@pytest.mark.parametrize("kind", [Classes, SeveralLabels])
def test_only_a_gain_stands_against_a_baseline_that_may_be_too_high(kind, survivors, verdict):
    def result(survivors, diagnostics, baseline=None):
        samples = pd.DataFrame({"clean": True, "robust": [i < survivors for i in range(50)]})
        if kind is SeveralLabels:
            labels = torch.eye(2).repeat(25, 1)
            scores = labels.where(torch.arange(50)[:, None] < survivors, 1 - labels)
            columns = {"label": labels, "clean": labels, "robust": scores}
            samples = pd.DataFrame({name: each.tolist() for name, each in columns.items()})
        threat = {"norm": "linf", "eps": 0.1}
        return Result(threat, samples, None, diagnostics, baseline=baseline, criterion=kind())

    baseline = result(20, list(from_counts({"random search": 4}, 50, counted=True)))
    assert result(survivors, [], baseline).verdict.startswith(verdict)


def test_a_weak_chosen_attack_is_counted_as_it_is_but_not_trusted(mlp, data):
    result = sh.evaluate(
        mlp, data, eps=0.12, attacks=[{"name": "pgd", "steps": 1, "step_size": 0.1}]
    )
    assert set(result.samples["broken_by"]) <= {"", "pgd"}
    assert "still-rising" in codes(result)
    assert not result.trusted


@pytest.mark.slow
def test_a_model_that_no_surrogate_opens_falls_to_search_and_is_not_trusted(mlp, data):
    class Oracle(nn.Module):
        def forward(self, x):
            with torch._C.DisableTorchFunction():  # as opaque as a call to another runtime
                return mlp(x.detach()).detach()

    result = sh.evaluate(Oracle(), data, eps=0.1)
    assert {"zero-gradient", "black-box-beats-white-box"} <= codes(result)
    assert result.robust.value <= sh.evaluate(mlp, data, eps=0.1).robust.value + 0.1
    assert not result.trusted


def test_survivors_of_an_unbounded_budget_are_reported(data):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    model[1].bias.data[3] = 1000
    result = sh.evaluate(model, data, eps=0.1, effort="quick")
    assert "unbounded-survivors" in codes(result)


@pytest.mark.parametrize(("count", "found"), [(10, []), (11, ["transfer-beats-direct"])])
def test_transfer_must_beat_direct_attack_by_more_than_luck(count, found):
    assert [each.code for each in from_counts({"transfer": count}, 1000, True)] == found


def test_running_out_of_device_memory_halves_the_batch(mlp, data):
    class Tight(nn.Module):
        def forward(self, x):
            if len(x) > 9:
                raise torch.OutOfMemoryError
            return mlp(x)

    result = sh.evaluate(Tight(), data, eps=0.1, effort="quick")
    assert result.robust == sh.evaluate(mlp, data, eps=0.1, effort="quick").robust
