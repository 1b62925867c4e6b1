"""Accuracy against a fault's strength, from `evaluate` and from an experiment."""

import json

import pytest
import torch
from safetensors.torch import save_file

import selfhealing as sh

FAULTS = [{"name": "rounding", "bits": [2]}, {"name": "weight-noise", "std": [0.8, 1.2]}]


@torch.no_grad()
def accuracy(model, x, y):
    return float(model(x).argmax(1).eq(y).float().mean())


def test_evaluate_gives_the_mean_over_draws_before_and_after(mlp, digits):
    data, fitted_on = digits.test.take(), digits.train.take(slice(300))[0]
    result = sh.evaluate(mlp, data, faults=FAULTS, draws=2, heal_on=fitted_on, seed=5)
    table = result.by_fault
    assert table["draws"].tolist() == [1, 2, 2]
    draws = [sh.with_fault(mlp, {"name": "weight-noise", "std": 1.2}, seed) for seed in (5, 6)]
    before = [accuracy(model, *data) for model in draws]
    after = [accuracy(sh.heal(model, fitted_on, reference=mlp, seed=5), *data) for model in draws]
    last = table.iloc[-1]
    assert [last["faulty"], last["healed"]] == pytest.approx([sum(before) / 2, sum(after) / 2])
    assert last["faulty_low"] <= min(before) <= max(before) <= last["faulty_high"]
    assert result.clean.value == pytest.approx(accuracy(mlp, *data))
    assert "weight-noise, std 1.2" in repr(result)
    assert [axes.get_xlabel() for axes in result.plot().axes] == ["bits", "std"]
    json.dumps(result.summary())


def test_all_three_models_meet_the_same_samples_of_a_file(mlp, digits, tmp_path):
    x, y = digits.train.take(slice(400))
    for name in ("one", "other"):
        save_file({"x": x, "y": y}, tmp_path / f"{name}.safetensors")
    for name, count in (("one", 80), ("other", 400)):
        result = sh.evaluate(
            mlp,
            tmp_path / "one.safetensors",
            faults=FAULTS[0],
            heal_on=tmp_path / f"{name}.safetensors",
        )
        (row,) = result.faults
        assert [result.clean.n, row["faulty"]["n"], row["healed"]["n"]] == [count] * 3


def test_without_samples_to_heal_on_only_the_faulty_figure_is_given(mlp, digits):
    result = sh.evaluate(mlp, digits.test.take(), faults="pruning")
    assert "healed" not in result.by_fault
    assert len(result.plot().axes) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"draws": 2}, "give faults"),
        ({"faults": "rounding", "eps": 0.1}, "take no threat"),
        ({"faults": "roundng"}, "rounding"),
        ({"faults": []}, "is empty"),
        ({"faults": {"name": "rounding", "bits": []}}, "no value for bits"),
        ({"faults": "drift", "draws": 0}, "whole number from 1"),
    ],
)
def test_arguments_that_cannot_work_are_refused(arguments, message, mlp, digits):
    with pytest.raises(sh.InputError, match=message):
        sh.evaluate(mlp, digits.test.take(), **arguments)


def test_an_experiment_reports_resumes_and_is_gated(command, tmp_path, monkeypatch):
    (file := tmp_path / "faults.toml").write_text(
        """
        kind = "faults"
        data = "digits"
        model = "mlp"
        draws = 2
        faults = [{ name = "weight-noise", std = [0.8, 1.2] }]
        """
    )
    status, printed, errors = command("run", file, "--out", out := tmp_path / "out")
    assert status == 0, errors
    assert "weight-noise, std 1.2" in printed
    rows = json.loads((out / "results.json").read_text())["rows"]
    assert all(row["healed"]["value"] > row["faulty"]["value"] + 0.05 for row in rows)
    assert "Error by layer" in (out / "report.html").read_text()

    monkeypatch.setattr("selfhealing.harness.faults.kind.with_fault", None)
    assert command("run", file, "--out", out, "--require", "healed>=0.5")[0] == 0
    assert command("run", file, "--out", out, "--require", "faulty>=0.9")[0] == 1
    status, _, errors = command("run", file, "--set", "threats=['blur']")
    assert status == 2
    assert "for a robustness experiment" in errors
