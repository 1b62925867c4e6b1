import io
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from selfhealing._internal.registry.lookup import installed
from selfhealing.cli.main import main
from selfhealing.harness.tensors.modality import Tensors

MODEL = """
import torch
from layers import SIGN

def build():
    linear = torch.nn.Linear(2, 2, bias=False)
    linear.weight.data = SIGN * OWN * torch.eye(2)
    return linear
"""
X = np.random.default_rng(0).random((40, 2), dtype=np.float32)


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    """Three models in files of one name. The first picks the larger input, the others don't."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, own, sign in (("a", 1, 1), ("b", -1, 1), ("c", 1, -1)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.py").write_text(MODEL.replace("OWN", str(own)))
        (tmp_path / name / "layers.py").write_text(f"SIGN = {sign}")
    np.savez("set.npz", x=X, y=X.argmax(1))


@pytest.fixture
def evaluate(command):
    def run(*options, model="a/model.py:build"):
        return command("evaluate", "--model", model, "--data", "set.npz", "--out", "out", *options)

    return run


def rows():
    return json.loads(Path("out/results.json").read_bytes())["rows"]


def test_models_in_files_of_one_name_each_get_their_own_figures(evaluate):
    status, table, _ = evaluate("--model=b/model.py:build", "--model=c/model.py:build", "--eps=0")
    assert (status, [row["clean"]["value"] for row in rows()]) == (0, [1, 0, 0])
    assert "\nmodel " in table
    assert "c/model.py:build, linf 0: Clean accuracy is 0.0%" in table


def test_all_the_data_is_used_unless_something_is_fitted(evaluate):
    pca = "defences=[{sites=['input'], embedding={name='pca', rank=1}}]"
    for change, count in (("seed=0", 40), (pca, 8), ("data.test_share=0.5", 20)):
        assert evaluate("--eps=0", "--set", change)[0] == 0
        assert rows()[0]["clean"]["n"] == count


def test_the_table_says_what_was_measured_and_every_adversarial_input_is_saved(
    evaluate, monkeypatch, tmp_path
):
    monkeypatch.setattr(Tensors, "shard_size", lambda *_: 16)
    status, table, _ = evaluate("--eps", "24/255", "--save-adversarial")
    survives = abs(X[:, 0] - X[:, 1]) > 48 / 255
    assert (status, rows()[0]["robust"]["value"]) == (0, pytest.approx(survives.mean()))
    assert table.startswith("linf 24/255: Robust accuracy is ")
    assert "\nModel: a/model.py:build\nData: " in table
    assert "survived" not in table
    assert "survived" in (tmp_path / "out/report.html").read_text("utf-8").split("<details>")[1]
    for said in ("set.npz, 40 samples", "Attacks: the default suite", "linf 24/255"):
        assert said in table
        assert said in (tmp_path / "out/report.html").read_text("utf-8")
    saved = np.load("out/adversarial/row-0.npz")
    assert abs(saved["x"] - X[saved["id"]]).max() == pytest.approx(24 / 255)
    assert ((saved["x"].argmax(1) == saved["y"]) == survives).all()
    assert "curve" not in rows()[0]
    evaluate("--eps=0")
    assert not list(tmp_path.glob("out/adversarial/*"))


def test_mean_labels_and_a_target_reach_the_model(evaluate):
    options = ["--mean=0.2,0", "--std=1,1", "--labels=left,right", "--target=right", "--eps=0"]
    status, table, _ = evaluate(*options)
    samples = pd.read_json("out/samples.jsonl", lines=True)
    assert samples["predicted_class"].tolist() == ["left" if a - 0.2 > b else "right" for a, b in X]
    assert (status, f"{X.argmax(1).sum()} samples are left out" in table) == (0, True)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("a/model.py:build", ["--curve"], "curve needs a threat"),
        ("a/model.py:build", ["--eps=8"], "did you mean 8/255"),
        ("a/model.py:build", ["--eps=0", "--mean=0.5"], "give both mean and std"),
        ("a/model.py:build", ["--eps=0", "--mean=1,1,1", "--std=1"], "have 3 values"),
        ("a/model.py:build", ["--eps=0", "--mean=125.3", "--std=63"], "'125.3/255'"),
        ("a/model.py:build", ["--eps=0", "--scores=1"], "one tensor only"),
        ("a/model.py:build", ["--eps=0", "--labels=a,b,c"], "2 outputs, but 3 labels"),
        ("a/none.py:build", ["--eps=0"], "can't be built"),
        ("a/model.py", ["--eps=0"], "as in model.py:build"),
        ("mlp", ["--eps=0"], "evaluate trains nothing"),
    ],
)
def test_bad_input_gets_one_line(evaluate, model, options, cause):
    status, stdout, stderr = evaluate(*options, model=model)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert cause in stderr


def test_the_command_in_its_own_process_loads_no_estimators_for_a_torch_model():
    words = (
        "-X importtime -m selfhealing evaluate --model a/model.py:build --data set.npz --out out"
    )
    done = subprocess.run([sys.executable, *words.split()], capture_output=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert "torch" in loaded and rows()[0]["clean"]["value"] == 1
    assert not [name for name in loaded if name.startswith(("sklearn.ensemble", "sklearn.impute"))]


def test_the_version_is_shown(command):
    assert command("--version")[:2] == (0, f"selfhealing {version('selfhealing')}\n")


def test_redirected_output_is_utf_8_whatever_the_code_page(monkeypatch):
    monkeypatch.setattr(sys, "stdout", redirected := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit):
        main(["show", "digits"])
    redirected.flush()
    assert "8×8" in redirected.buffer.getvalue().decode("utf-8")


def test_the_published_resnet_20_has_its_true_accuracy(command, real_models, real_data, tmp_path):
    home = (real_models / "resnet20").as_posix()
    (tmp_path / "exp.toml").write_text(
        f"data = '{real_data('cifar10-200.npz')}'\ndefences = []\n"
        "threats = [{norm = 'linf', eps = 0}]\n[model]\n"
        f"name = '{home}/resnet.py:resnet20'\nweights = '{home}/resnet20-12fca82f.th'\n"
        "mean = [0.485, 0.456, 0.406]\nstd = [0.229, 0.224, 0.225]\n"
    )
    assert command("run", "exp.toml", "--out", "out")[0] == 0
    assert (rows()[0]["clean"]["value"], rows()[0]["clean"]["n"]) == (pytest.approx(0.925), 200)


def test_a_plugin_without_mean_and_std_gets_them_too(evaluate, monkeypatch):
    monkeypatch.setitem(installed().entries, "model", dict(installed().entries["model"]))
    monkeypatch.setattr(installed(), "sources", {})
    Path("mine.py").write_text(
        "import torch\nimport selfhealing as sh\n"
        "class Plain:\n    trained = True\n"
        "    def build(self, data):\n        return torch.nn.Identity()\n"
        "@sh.hookimpl\ndef register_models():\n    yield sh.Ref('plain', Plain, 'No change')\n"
    )
    options = ["--set=plugins=['mine.py']", "--mean=0.2,0", "--std=1,1", "--eps=0"]
    assert evaluate(*options, model="plain")[0] == 0
    expected = ((X - [0.2, 0]).argmax(1) == X.argmax(1)).mean()
    assert rows()[0]["clean"]["value"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--norm", "l2", "--eps", 1, "--norm", "linf"], "--norm takes one value"),
        (["--set", "threats=['blur']"], "would undo another option"),
        (["--samples", 5, "--set", "samples=9"], "given twice"),
    ],
)
def test_an_option_that_another_would_undo_is_refused(command, options, message):
    status, _, err = command(
        "evaluate", "--model", "mlp", "--data", "digits", "--eps", 0.1, *options
    )
    assert (status, message in err) == (2, True)
