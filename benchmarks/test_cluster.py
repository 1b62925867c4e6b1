"""Two one-thread workers beside one and none. Run it on an idle machine with two cores."""

import time

import pytest

from selfhealing.harness.runs.runner import read_experiment, run_experiment
from selfhealing.harness.runs.workers.cluster import connected

EXPERIMENT = """
data = "fashion-mnist"
model = { name = "cnn", width = 8, hidden = 64 }
trainer = { name = "pgd-at", eps = 0.1, steps = 1, epochs = 1 }
defences = []
threats = [{ eps = 0.1 }]
curve = false
"""


def seconds(workers, folder):
    """Wall time of a run on 6,144 samples, after one that warms the workers and the cache."""
    with connected(workers, None) as cluster:
        for samples in (1024, 6144):
            experiment = read_experiment(folder / "exp.toml", [f"samples={samples}"])
            start = time.perf_counter()
            run = run_experiment(experiment, folder / f"{workers}-{samples}", workers=cluster)
    return time.perf_counter() - start, run.results


def test_two_workers_are_70_percent_faster_than_one(tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (tmp_path / "exp.toml").write_text(EXPERIMENT)
    (serial, _), (one, first), (two, second) = (seconds(n, tmp_path) for n in (None, 1, 2))
    print(f"\nno worker {serial:.1f} s, one {one:.1f} s, two {two:.1f} s: {one / two:.2f} times")
    assert first == second
    assert one / two >= 1.7
    assert one <= 1.5 * serial
