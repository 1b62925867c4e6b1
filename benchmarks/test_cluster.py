"""Two one-thread workers beside one and none. Run it on an idle machine with two cores."""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import mean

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


def independent_seconds(folder):
    """The time of each of two such runs side by side, which share only the machine."""
    folders = [folder / name for name in ("left", "right")]
    for own in folders:
        own.mkdir()
        (own / "exp.toml").write_text(EXPERIMENT)
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        return mean(taken for taken, _ in pool.map(seconds, [None, None], folders))


def test_two_workers_gain_nearly_what_two_independent_runs_do(tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (tmp_path / "exp.toml").write_text(EXPERIMENT)
    (serial, _), (one, first), (two, second) = (seconds(n, tmp_path) for n in (None, 1, 2))
    possible = 2 * serial / independent_seconds(tmp_path)
    print(f"\nno worker {serial:.1f} s, one {one:.1f} s, two {two:.1f} s: {one / two:.2f} times")
    print(f"two independent runs reach {possible:.2f} times")
    assert first == second
    assert one / two >= 0.85 * possible
    assert one <= 1.5 * serial
