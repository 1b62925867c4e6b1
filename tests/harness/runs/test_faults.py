import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import selfhealing as sh
from selfhealing.harness.evaluation.shards import Shard

FORMAT_1 = Path(__file__).parents[2] / "stored/format-1"
KILLER = """
import os, random, shutil, signal, sys, time
from pathlib import Path
from selfhealing.harness.core import stats
from selfhealing.harness.tensors.modality import Tensors
from selfhealing.harness.runs import runner

stats._MOST_PAIRS, Tensors.shard_size, runner.write_report = 3, lambda *_: 10, lambda *_: None
project, moments = Path(sys.argv[1]), random.Random(0)
experiment = runner.read_experiment(project / "exp.toml")
runner.run_experiment(experiment, project / "warm")
start = time.perf_counter()
runner.run_experiment(experiment, project / "whole")
length = time.perf_counter() - start
for kill in range(50):
    folder = project / f"killed{kill // 10}"
    before = {path: path.stat().st_ino for path in folder.glob("shards/*.safetensors")}
    if not (child := os.fork()):
        runner.run_experiment(experiment, folder)
        os._exit(0)
    time.sleep(moments.uniform(0, length / 3))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] in (0, signal.SIGKILL)
    assert all(path.stat().st_ino == number for path, number in before.items())
    if kill % 10 == 9:
        runner.run_experiment(experiment, folder)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fifty_kills_lose_no_shard_and_change_no_number(project):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", KILLER, project], check=True, env=environment)
    found = {(project / f"killed{n}/samples.jsonl").read_text() for n in range(5)}
    assert found == {(project / "whole/samples.jsonl").read_text()}


@pytest.mark.slow
def test_a_full_disk_is_named_and_the_run_resumes(project, run, command, monkeypatch):
    room, fsync = iter(range(random.randint(2, 6))), os.fsync

    def filling(file):
        if next(room, None) is None:
            raise OSError(28, "No space left on device")
        fsync(file)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        status, _, stderr = command("run", project / "exp.toml", "--out", project / "out")
    assert (status, stderr.endswith("No space left on device\n")) == (2, True)
    assert not (project / "out/results.json").exists()
    assert run() == run(out="whole")


def test_ctrl_c_says_how_to_resume(project, command, monkeypatch):
    monkeypatch.setattr(Shard, "attack", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    status, _, stderr = command("run", project / "exp.toml", "--out", project / "out")
    assert (status, "the same command resumes" in stderr) == (130, True)


@pytest.mark.parametrize("kind", ["robustness", "retention", "requirements"])
def test_a_format_1_run_folder_opens(kind, command, tmp_path):
    status, shown, stderr = command("report", FORMAT_1 / kind, "--out", tmp_path / "report.html")
    assert status == 0, stderr
    row = json.loads((FORMAT_1 / kind / "results.json").read_text())["rows"][-1]
    assert (row.get("defence") or row.get("policy") or row["trainer"]) in shown
    assert "<img" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["pca+riccati", "tucker+pid", "residual+learned"])
def test_a_format_1_controller_gives_the_scores_that_it_did(name):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 10))
    model.load_state_dict(safetensors.torch.load_file(FORMAT_1 / "weights.safetensors"))
    known = safetensors.torch.load_file(FORMAT_1 / "scores.safetensors")
    healed = sh.load(FORMAT_1 / f"robustness/controllers/{name}.safetensors", model)
    torch.testing.assert_close(healed(known["inputs"]), known[name], atol=1e-4, rtol=1e-4)


def test_a_format_1_controller_of_a_hub_model_gives_the_scores_that_it_did(tmp_path):
    folder = FORMAT_1 / "hub"
    model, known = sh.pretrained(folder), safetensors.torch.load_file(folder / "scores.safetensors")
    healed = sh.load(folder / "controller.safetensors", model)
    torch.testing.assert_close(healed(known["inputs"]), known["scores"], atol=1e-5, rtol=1e-4)
    sh.save(healed, tmp_path / "again")
    assert sh.load(tmp_path / "again", model)(known["inputs"]).equal(healed(known["inputs"]))
    model.classifier[1].bias.data[0] += 1e-4
    with pytest.raises(sh.InputError, match="the weights differ"):
        sh.load(folder / "controller.safetensors", model)


@pytest.mark.parametrize("name", ["threat", "smoothed"])
def test_a_format_1_controller_that_was_trained_gives_the_scores_that_it_did(name):
    folder, widths = FORMAT_1 / "fitted", [1, *[4] * 7]
    layers = [
        m for n in widths for m in (nn.Conv2d(n, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
    ]
    model = nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64, 10))
    model.load_state_dict(safetensors.torch.load_file(folder / "weights.safetensors"))
    known = safetensors.torch.load_file(folder / "scores.safetensors")
    healed = sh.load(folder / f"{name}.safetensors", model)
    torch.testing.assert_close(
        healed.controlled(known["inputs"]), known[name], atol=1e-4, rtol=1e-4
    )
    assert hasattr(healed, "certify") == (name == "smoothed")
