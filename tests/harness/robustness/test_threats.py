"""Threats in experiment files: tables by column name, unions, targets and corrupted sets."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import selfhealing as sh
from selfhealing._internal.registry.lookup import build
from selfhealing.harness.inputs.table_threats import on_table
from selfhealing.harness.inputs.threats import parse_threat


@pytest.mark.slow
def test_several_threats_get_a_union_row(project, run):
    threats = "threats=[{eps=0.03}, {norm='l0', eps=1}, {name='patch', size=1, target=3}]"
    rows = run("--set", threats)
    assert [row["threat"].get("label") for row in rows] == [None] * 6 + ["union"] * 2
    samples = pd.read_json(project / "out/samples.jsonl", lines=True).query("defence == 'none'")
    each = samples.pivot(index="id", columns="threat", values="robust")
    assert each.pop("union").equals(each.all(axis=1))
    assert "patch 1 to class 3" in (project / "out/report.html").read_text()


def test_a_dataframes_limits_go_by_name_in_its_own_units():
    frame = pd.DataFrame(
        torch.rand(200, 3).numpy() * [70, 80, 1e5], columns=["Age", "hours", "pay"]
    )
    model = nn.Linear(3, 1)
    model.weight.data, model.bias.data = torch.tensor([[0.1, 0.05, 1e-5]]), torch.tensor([-6.0])
    x = torch.tensor(frame.to_numpy()).float()
    y = model(x)[:, 0] > 0
    limits = {"eps": {"age": 5, "hours": 10}, "bounds": {"hours": (0, 80)}}
    result = sh.evaluate(model, (frame, y), **limits)
    worst = x + (1 - 2 * y.float())[:, None] * torch.tensor([5, 10, 0])
    worst[:, 1].clamp_(0, 80)
    assert result.samples["robust"].tolist() == ((model(worst)[:, 0] > 0) == y).tolist()
    assert result.adversarial[:, 2].equal(x[:, 2])
    assert [each["column"] for each in result.changes] == ["Age", "hours"]
    assert result.changes[0]["max"] == pytest.approx(5, abs=1e-3)
    healed = sh.heal(model, (frame, y), threat={"eps": limits["eps"]}, trainer={"epochs": 1})
    assert healed.recipe.threat["eps"] == limits["eps"]
    with pytest.raises(sh.InputError, match="unknown column 'hour': did you mean 'hours'"):
        sh.evaluate(model, (frame, y), eps={"hour": 1})


@pytest.fixture
def people(tmp_path):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"age": draw.integers(18, 70, 300), "hours": draw.integers(10, 60, 300)})
    frame["job"], frame["town"] = draw.choice(list("abcd"), 300), draw.choice(["x", "y"], 300)
    frame["rich"] = frame["age"] + frame["hours"] + 15 * (frame["job"] == "a") > 82
    frame.to_csv(tmp_path / "people.csv", index=False)
    return {"name": "table", "path": str(tmp_path / "people.csv"), "label": "rich"}


def test_a_named_category_may_become_any_other_and_matches_brute_force(people):
    table = build("dataset", {**people, "group": []}).table()
    x, names = table.train.features[:200], table.columns
    model = nn.Sequential(nn.Linear(x.shape[1], 3)).requires_grad_(False)
    y, jobs = model(x).argmax(1), [n for n, name in enumerate(names) if name.startswith("job=")]
    step = 4 / table.encoding.columns[0].scale
    expected = torch.ones(200, dtype=torch.bool)
    for job in jobs:
        for sign in (1, -1):
            tried = x.clone()
            tried[:, jobs], tried[:, job], tried[:, 0] = 0, 1, x[:, 0] + sign * step
            expected &= model(tried).argmax(1) == y
    threat = on_table(parse_threat({"eps": {"age": 4, "job": "any"}}), table.encoding)
    result = sh.evaluate(model, (x, y), threat=threat, bounds=None)
    assert 10 < expected.sum() < 190
    assert result.samples["robust"].tolist() == expected.tolist()
    assert result.adversarial[:, jobs].sort(1).values.equal(x[:, jobs].sort(1).values)


@pytest.mark.slow
def test_only_the_named_columns_of_a_file_change(people, command, tmp_path):
    (tmp_path / "exp.toml").write_text(
        "data = {name = 'table', path = 'people.csv', label = 'rich'}\nmodel = 'mlp'\n"
        "threats = [{eps = {Age = 3, hours = 5}}]\nsave_adversarial = true\neffort = 'quick'\n"
        "defences = [{threat = {eps = {age = 3, job = 'any'}}, trainer = {epochs = 1}}]"
    )
    arguments = "run", tmp_path / "exp.toml", "--out", tmp_path / "out", "--json"
    status, shown, stderr = command(*arguments)
    assert status == 0, stderr
    row = json.loads(shown)["rows"][0]
    saved = np.load(tmp_path / "out" / row["adversarial"])["x"]
    moved = saved - build("dataset", {**people, "group": []}).table().test.features.numpy()
    assert moved.any(0).tolist() == [True, True] + [False] * 6
    assert [(c["column"], round(c["max"])) for c in row["changes"]] == [("age", 3), ("hours", 5)]
    assert "Changes by column" in (tmp_path / "out/report.html").read_text()
    for threat, cause in (("{eps=0.1}", "go by column name"), ("{eps={job=1}}", "is categorical")):
        status, _, stderr = command(*arguments, "--set", f"threats=[{threat}]")
        assert (status, cause in stderr) == (2, True)


@pytest.fixture
def corrupted(project):
    """Three corruptions of the project's 400 images, one of them outside the benchmark's mean."""
    arrays, draw = np.load(project / "set.npz"), np.random.default_rng(0)
    (folder := project / "DIGITS-C").mkdir()
    np.save(folder / "labels.npy", np.tile(arrays["y"], 5).astype(np.uint8))
    for name, strength in (("fog", 20), ("shot_noise", 40), ("spatter", 80)):
        clean = 255 * arrays["x"].transpose(0, 2, 3, 1)
        copies = [clean + draw.normal(0, strength * n, clean.shape) for n in range(1, 6)]
        np.save(folder / f"{name}.npy", np.concatenate(copies).clip(0, 255).astype(np.uint8))
    return folder


def test_corrupted_sets_give_plain_accuracy_by_severity(project, corrupted, mlp):
    arrays = np.load(project / "set.npz")
    threat = {"name": "corrupted-sets", "path": corrupted}
    result = sh.evaluate(mlp, (arrays["x"], arrays["y"]), threat=threat)
    expected = {}
    for name in ("fog", "shot_noise", "spatter"):
        images = torch.tensor(np.load(corrupted / f"{name}.npy")).permute(0, 3, 1, 2) / 255
        expected[name] = (mlp(images).argmax(1).view(5, -1).numpy() == arrays["y"]).mean(1)
    assert result.by_corruption.to_numpy() == pytest.approx(np.stack(list(expected.values())))
    assert result.robust.value == pytest.approx(np.mean([expected["fog"], expected["shot_noise"]]))
    assert result.clean.value > result.robust.value
    np.save(corrupted / "fog.npy", np.zeros((7, 8, 8, 1), np.uint8))
    with pytest.raises(sh.InputError, match="isn't five severities"):
        sh.evaluate(mlp, (arrays["x"], arrays["y"]), threat=threat)


@pytest.mark.slow
def test_a_run_reports_corrupted_sets(project, corrupted, run):
    rows = run("--set", "threats=[{name='corrupted-sets', path='DIGITS-C'}, {eps=0.01}]")
    assert [len(row.get("sets", ())) for row in rows] == [15, 15, 0, 0]
    assert "McNemar" in rows[1]["verdict"]
    assert "spatter *" in (project / "out/report.html").read_text()


def test_a_run_of_corruptions_alone_names_no_attack(project, command):
    settings = "threats=['gaussian-noise', 'blur']", "save_adversarial=true", "description=''"
    arguments = project / "exp.toml", "--out", project / "out", *(f"--set={s}" for s in settings)
    status, shown, stderr = command("run", *arguments)
    assert status == 0, stderr
    (header,) = (line for line in shown.splitlines() if line.startswith("defence "))
    assert re.split(r"  +", header.strip())[2:] == ["clean", "under corruption", "overhead"]
    page = (project / "out/report.html").read_text().partition("&#34;experiment&#34;")[0]
    words = re.sub(r'data:[^"]+', "", page) + shown
    assert not re.findall(r"(?i)attack|robust\b|oblivious", words)
    saved, samples = np.load(project / "out/adversarial/row-0.npz"), np.load(project / "set.npz")
    noise = saved["x"] - samples["x"][saved["id"]]
    assert 0 < np.abs(noise).max() < 0.6
