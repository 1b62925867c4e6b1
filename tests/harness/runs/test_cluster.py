"""Real scheduler and worker processes on the loopback address, each in a folder of its own."""

import json
import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch import nn

from selfhealing._internal.registry.lookup import installed
from selfhealing.harness.core.storage import Record
from selfhealing.harness.runs.workers import serialization
from selfhealing.harness.runs.workers.cluster import connected
from selfhealing.harness.tensors.modality import Tensors
from selfhealing.plugins.attacks.pgd import PGD

pytest.importorskip("distributed")
OWN_MODULE = """
from torch import nn
class Net(nn.Sequential):
    def forward(self, x):
        return 2 * super().forward(x)
def make(width):
    return Net(nn.Flatten(), nn.Linear(64, width))
"""
OWN_ATTACK = """
import selfhealing as sh
from selfhealing.plugins.attacks.pgd import PGD
class Mine(PGD):
    pass
@sh.hookimpl
def register_attacks():
    yield sh.Ref("mine", Mine)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The scheduler's address, and the two workers."""

    def start(*arguments):
        command = [
            sys.executable,
            "-m",
            "dask",
            *arguments,
            "--host",
            "127.0.0.1",
            "--no-dashboard",
        ]
        own = {
            "cwd": tmp_path_factory.mktemp("machine"),
            "env": {**os.environ, "OMP_NUM_THREADS": "1"},
        }
        return subprocess.Popen(
            [*command, "--dashboard-address", "127.0.0.1:0"], stderr=subprocess.DEVNULL, **own
        )

    file = tmp_path_factory.mktemp("address") / "scheduler.json"
    started = [start("scheduler", "--port", "0", "--scheduler-file", file)]
    try:
        while not (file.exists() and file.read_text().endswith("}")):
            assert started[0].poll() is None
            time.sleep(0.1)
        address = json.loads(file.read_text())["address"]
        started += [start("worker", address, "--no-nanny", "--nthreads", n) for n in "21"]
        yield address, started[1:]
    finally:
        for process in started:
            process.kill()
            process.wait()


def without_times(shown):
    rows = json.loads(shown)["rows"]
    return [{**row, "seconds": None, "overhead": None} for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "kind='retention'\ndata='two-blobs'\npolicies=['erm']\nseeds=2\nusers=30\nhorizon=3\n"
        "steps=6\nyardstick=false",
        "kind='requirements'\ndata='two-blobs'\ntraining={epochs=2}\n"
        "requirements=[{name='rate-disparity', level=0.1}]",
    ],
)
def test_other_kinds_give_their_serial_results(cluster, settings, command, tmp_path):
    (tmp_path / "exp.toml").write_text(settings)
    serial, spread = (
        command("run", tmp_path / "exp.toml", "--json", "--out", tmp_path / out, *more)
        for out, more in (("serial", ()), ("spread", ("--scheduler", cluster[0])))
    )
    assert spread[0] == 0, spread[2]
    assert without_times(spread[1]) == without_times(serial[1])


@pytest.mark.slow
def test_a_sweep_of_own_code_survives_a_killed_worker(cluster, project, run, monkeypatch):
    monkeypatch.setitem(installed().entries, "attack", dict(installed().entries["attack"]))
    monkeypatch.setattr(installed(), "sources", {})
    monkeypatch.setattr(Tensors, "shard_size", lambda *_: 10)
    (project / "own_network.py").write_text(OWN_MODULE)
    (project / "mine.py").write_text(OWN_ATTACK)
    own = ["plugins=['mine.py']", "attacks=['mine']", "effort=standard", "sweep={seed=[0, 1]}"]
    arguments = [part for each in own for part in ("--set", each)]
    serial = run(*arguments, out="serial")

    def kill_one():
        while len(list(project.glob("spread/shards/*.safetensors"))) < 6:
            time.sleep(0.01)
        cluster[1][0].kill()

    threading.Thread(target=kill_one, daemon=True).start()
    monkeypatch.setattr(PGD, "propose", lambda *_: pytest.fail("it ran here, not on a worker"))
    assert run(*arguments, "--scheduler", cluster[0], out="spread") == serial
    assert cluster[1][0].wait(5) < 0
    samples = [(project / out / "samples.jsonl").read_text() for out in ("serial", "spread")]
    assert samples[0] == samples[1]
    assert '"broken_by":"mine"' in samples[1]


@pytest.mark.slow
def test_local_workers_give_the_serial_results(run):
    assert run("--workers", 2, out="spread") == run()


@pytest.mark.slow
def test_local_workers_keep_mallocs_own_settings(tmp_path, monkeypatch):
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)
    with connected(1, None) as workers:
        workers.start(lambda: Record(notes=dict.fromkeys(os.environ)), tmp_path / "shard")
        workers.wait(tmp_path / "shard")
    environment = Record.read(tmp_path / "shard").notes
    assert "OMP_NUM_THREADS" in environment
    assert "MALLOC_TRIM_THRESHOLD_" not in environment


def test_a_model_is_packed_once_and_a_slice_without_the_rest():
    sent, model, data = [], nn.Linear(300, 300), torch.rand(1000, 100)
    packer = serialization.Packer(lambda content: sent.append(content) or content)
    for rows in data[:20].split(10):
        parcel = packer.pack(
            lambda rows=rows: serialization.Record({"sum": model.bias.sum() + rows.sum()})
        )
        assert len(parcel[2]) < 20_000
        assert serialization.unpack_and_run(*parcel).tensors["sum"] == model.bias.sum() + rows.sum()
    assert len(sent) == 1
    with pytest.raises(ValueError, match="another version"):
        serialization.unpack_and_run("other", *parcel[1:])


@pytest.mark.slow
def test_local_workers_get_one_gpu_each(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with connected(2, None, "cuda") as workers:
        seen = workers._client.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
    assert sorted(seen.values()) == ["3", "5"]
