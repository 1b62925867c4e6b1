import json
import sys

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from filelock import FileLock

import selfhealing as sh
from selfhealing.harness.core import storage
from selfhealing.harness.evaluation.shards import Shard


@pytest.fixture
def attacked(monkeypatch):
    """Grows by one for each shard that is computed."""
    calls, attack = [], Shard.attack
    monkeypatch.setattr(Shard, "attack", lambda *given: calls.append(1) or attack(*given))
    return calls


@pytest.mark.slow
def test_a_run_of_a_users_model_fills_its_folder(project, run):
    rows = run("--set", "curve=true")
    results = json.loads((project / "out/results.json").read_text())
    assert (results["format"], results["kind"]) == (1, "robustness")
    assert [row["defence"] for row in rows] == ["none", "pca+riccati"]
    assert rows[1]["threat"] == {"norm": "linf", "eps": 16 / 255}
    assert results["rows"][0]["overhead"] == 1 < results["rows"][1]["overhead"]
    assert rows[1]["curve"]["robust"][20] == rows[1]["robust"]

    samples = pd.read_json(project / "out/samples.jsonl", lines=True).query("defence != 'none'")
    assert samples["robust"].mean() == rows[1]["robust"]["value"]
    assert samples["id"].nunique() == 40 < samples["id"].max()

    model = sys.modules["own_network"].make(10)
    safetensors.torch.load_model(model, project / "weights.safetensors")
    healed = sh.load(project / "out/controllers/pca+riccati.safetensors", model)
    x = torch.tensor(np.load(project / "set.npz")["x"])[samples["id"].tolist()]
    assert healed(x).argmax(1).tolist() == samples["prediction"].tolist()
    page = (project / "out/report.html").read_text()
    assert page.count("data:image/png") == 5
    assert "http" not in page.replace("http-equiv", "").split("data:image")[0]


@pytest.mark.slow
def test_a_run_stopped_at_any_write_resumes_to_the_same_results(project, run, command, monkeypatch):
    monkeypatch.setattr("selfhealing.harness.runs.runner.write_report", lambda *_: None)
    writes, replace = [], storage.Path.replace

    def dying(partial, path):
        writes.append(path)
        if len(writes) == limit:
            raise KeyboardInterrupt
        return replace(partial, path)

    limit = 0
    monkeypatch.setattr(storage.Path, "replace", dying)
    expected, count = run(), len(writes)
    for limit in range(1, count + 1):
        writes.clear()
        status, _, stderr = command("run", project / "exp.toml", "--out", project / f"cut{limit}")
        assert (status, "the same command resumes" in stderr) == (130, True)
        assert not (project / f"cut{limit}/results.json").exists()
        assert run(out=f"cut{limit}") == expected
    assert count >= 9


@pytest.mark.slow
def test_finished_work_is_reused_and_damaged_work_is_redone(project, run, attacked):
    expected = run()
    assert (run(), len(attacked)) == (expected, 2)
    for shard in (project / "out/shards").iterdir():
        shard.write_bytes(shard.read_bytes()[:-5])
    assert (run(), len(attacked)) == (expected, 4)


def _other_weights(project):
    state = safetensors.torch.load_file(project / "weights.safetensors")
    safetensors.torch.save_file(
        {**state, "1.bias": torch.eye(10)[0]}, project / "weights.safetensors"
    )


def _other_data(project):
    arrays = dict(np.load(project / "set.npz"))
    np.savez(project / "set.npz", x=arrays["x"] * 0.9, y=arrays["y"])


def _other_code(project):
    (project / "own_network.py").write_text(
        (project / "own_network.py").read_text().replace("width))", "width), nn.Tanh())")
    )
    del sys.modules["own_network"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "setting", "redone"),
    [
        (_other_weights, "seed=0", 2),
        (_other_data, "seed=0", 2),
        (_other_code, "seed=0", 2),
        (None, "threats.0.eps=0.02", 2),
        (None, "attacks=['cascade']", 2),
        (None, "defences.0.controller.c=3", 1),
        (None, "defences.0.name=mine", 0),
    ],
)
def test_a_changed_input_recomputes_what_depends_on_it(
    project, run, attacked, monkeypatch, change, setting, redone
):
    monkeypatch.setattr("selfhealing.harness.runs.runner.write_report", lambda *_: None)
    if setting.startswith("defences.0.controller"):
        (file := project / "exp.toml").write_text(
            file.read_text().replace("[[defences]]", "[[defences]]\ncontroller = 'riccati'")
        )
    run()
    if change:
        change(project)
    changed = run("--set", setting)
    assert len(attacked) == 2 + redone
    assert changed == run("--set", setting, out="fresh")


@pytest.mark.slow
def test_names_stay_text_and_runs_are_compared(project, run, command):
    run("--set", r"defences.0.name='<script>$\bad{$[/b]'")
    run("--set", "threats=[{name='blur'}]", out="other")
    status, table, _ = command(
        "report", project / "out", project / "other", "--out", project / "both.html"
    )
    page = (project / "both.html").read_text()
    assert status == 0
    assert r"<script>$\bad{$[/b]" in table
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert "blur 1" in page
    assert command("report", project / "out", "--out", project / "exp.toml")[0] == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--set", "sample=3"], "unknown key 'sample': did you mean 'samples'?"),
        (["--set", "kind=robustnes"], "did you mean 'robustness'?"),
        (["--set", "data=digts"], "did you mean 'digits'?"),
        (["--set", "data=absent.npz"], "cannot read arrays"),
        (["--set", "threats.0.eps=8"], "did you mean 8/255?"),
        (["--set", "threats.0.eps=8/0"], "neither a number nor a fraction"),
        (["--set", "threats.3.eps=1"], "position in the list"),
        (["--set", "defences.0.sites=['9']"], "unknown site '9'"),
        (["--set", "defences=[{}, {}]"], "is taken"),
        (["--set", "model.weights=exp.toml"], "holds no weights"),
        (["--set", "model.name=own_network:mak"], "can't be built: AttributeError"),
        (["--set", "bounds=[0, 0.5]"], "outside the bounds"),
        (["--set", "seed"], "KEY=VALUE"),
        (["--samples", "0"], "samples: input should be greater"),
        (["--device", "abacus"], "the device 'abacus' can't be used"),
        (["--out", "{project}"], "holds files that aren't a run's"),
        (["--out", "{project}/exp.toml/inside"], "cannot write to"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(project, command, arguments, cause):
    arguments = [each.replace("{project}", str(project)) for each in arguments]
    status, stdout, stderr = command(
        "run", project / "exp.toml", "--out", project / "out", *arguments
    )
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert cause in stderr


def test_two_runs_cannot_share_a_folder(project, run, command):
    run()
    with FileLock(project / "out/.selfhealing-run.lock"):
        status, _, stderr = command("run", project / "exp.toml", "--out", project / "out")
    assert (status, "another run is using" in stderr) == (2, True)
