"""A run that is killed, stopped or out of disk space loses nothing and resumes."""

import os
import random
import signal
import subprocess
import sys

import pytest

from selfhealing.harness.evaluation.shards import Shard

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
