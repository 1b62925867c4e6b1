"""Defence plugins in an experiment, beside healing."""

import json

import pandas as pd
import pytest

from selfhealing._internal.registry.lookup import installed
from selfhealing.plugins.trainers.guarded import GuardedTraining

PLUGIN = """
import torch
import selfhealing as sh

def same(model, data):
    assert data.test.ids.equal(data.train.ids)
    return model

class Rounded(torch.nn.Module):
    def forward(self, x):
        return (x * 255).round() / 255

def masking(model, data):
    return torch.nn.Sequential(Rounded(), model)

def blank(model, data):
    model[1].weight.data.zero_()
    return model

def narrow(model, data):
    return torch.nn.Sequential(model, torch.nn.Linear(10, 3))

@sh.hookimpl
def register_defences():
    return [sh.Ref(each.__name__, each) for each in (same, masking, blank, narrow)]
"""


@pytest.fixture(autouse=True)
def plugin(project, monkeypatch):
    monkeypatch.setitem(installed().entries, "defence", dict(installed().entries["defence"]))
    monkeypatch.setattr(installed(), "sources", {})
    (project / "mine.py").write_text(PLUGIN)
    (file := project / "exp.toml").write_text('plugins = ["mine.py"]\n' + file.read_text())


@pytest.mark.slow
def test_plugins_meet_the_attacks_beside_healing(project, run, command):
    ours = "{name='tent', embedding={name='pca', rank=20}}"
    listed = f"defences=['blank', {{name='same', label='copy'}}, 'masking', {ours}]"
    rows = {row["defence"]: row for row in run("--set", listed, "--set", "samples=20")}
    assert list(rows) == ["none", "blank", "copy", "masking", "tent"]
    assert "fit" in rows["tent"]
    table = pd.read_json(project / "out/samples.jsonl", lines=True).groupby("defence")
    assert set(table.get_group("blank")["prediction"]) == {0}
    assert rows["copy"]["robust"] == rows["none"]["robust"] != rows["blank"]["robust"]
    # Rounding moves a value by 1/510 at most, so it only hides the gradient.
    assert rows["masking"]["robust"]["value"] <= rows["none"]["robust"]["value"] + 0.05
    assert rows["none"]["robust"]["value"] < rows["none"]["clean"]["value"] - 0.1
    stored = json.loads((project / "out/experiment.json").read_text())["defences"]
    assert stored[1] == {"name": "same", "label": "copy"}
    status, _, stderr = command(
        "export", project / "out", "--defence", "copy", "--out", project / "m.pt2"
    )
    assert (status, "copy is a defence plugin" in stderr) == (2, True), stderr


@pytest.mark.slow
def test_a_resumed_run_does_not_fine_tune_again(run, monkeypatch):
    listed = "--set", "defences=['adversarial-fine-tuning', 'jpeg']", "--set", "samples=12"
    budgets, train = [], GuardedTraining.train

    def watched(self, model, data):
        budgets.append([each.eps for each in self.threats])
        return train(self, model, data)

    monkeypatch.setattr(GuardedTraining, "train", watched)
    assert run(*listed, "--set", "fit_samples=64") == run(*listed, "--set", "fit_samples=64")
    assert budgets == [[16 / 255]]
    run(*listed, "--set", "fit_samples=64", "--set", "threats.0.eps=0.01")
    assert budgets[1:] == [[0.01]]


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ("'batch-norm'", "'batch-norm' can't work here: the model has no BatchNorm"),
        ("'tent'", "'tent' can't work here: the model has no normalisation"),
        ("'narrow'", "'narrow' can't work here: its scores have shape (4, 3)"),
        ("{name='adversarial-fine-tuning', trainer={epoch=1}}", "did you mean 'epochs'"),
        ("'tnet'", "did you mean 'tent'"),
        ("{name='tent', step=2}", "did you mean 'steps'"),
        ("'same', 'same'", "give each a `label`"),
    ],
)
def test_a_defence_that_cannot_work_is_refused_by_name(project, command, listed, cause):
    arguments = "--out", project / "out", "--set", f"defences=[{listed}]"
    status, _, stderr = command("run", project / "exp.toml", *arguments)
    assert (status, cause in stderr) == (2, True), stderr
