"""How evaluation scales with the number of samples, and the cost of a PGD step beside peers'."""

import time

import pytest
import torch

import selfhealing as sh
from benchmarks.measure import in_own_process
from benchmarks.subjects import MODELS, REPORTED, SMALL
from selfhealing.api.attack import Target
from selfhealing.api.threat import Ball
from selfhealing.plugins.attacks.pgd import PGD

STEPS, EPS = 20, 0.1


def evaluate(count):
    model, data = SMALL.load(MODELS)
    start = time.process_time()
    sh.evaluate(model, data.test.split(count, 0)[0], eps=EPS)
    return time.process_time() - start


def growth(label):
    """Time per sample and peak memory on 10,000 samples, each over that on 1,000."""
    SMALL.load(MODELS)
    (few, low), (many, high) = (in_own_process(evaluate, count) for count in (1000, 10_000))
    print(f"\n{label}, 1,000 samples: {few:.1f} ms each, peak {low:.0f} MiB")
    print(f"{label}, 10,000 samples: {many / 10:.1f} ms each, peak {high:.0f} MiB")
    return many / 10 / few, high / low


def test_time_per_sample_is_flat():
    assert growth("default")[0] <= 1.2


def test_memory_is_flat_but_for_pytorchs_kernel_caches(monkeypatch):
    """They keep a kernel for each layer and batch size, up to 1,024, and fill during a long run."""
    monkeypatch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "1")
    assert growth("small caches")[1] <= 1.2


def ours(model, x, y):
    return PGD(steps=STEPS).propose(Target(model), Ball(eps=EPS).around(x, (0, 1)), y)


def foolbox(model, x, y):
    peer = pytest.importorskip("foolbox")
    return peer.attacks.LinfPGD(steps=STEPS).run(
        peer.PyTorchModel(model, (0, 1)), x, y, epsilon=EPS
    )


def torchattacks(model, x, y):
    return pytest.importorskip("torchattacks").PGD(model, EPS, EPS / 8, STEPS)(x, y)


@pytest.mark.benchmark(timer=time.process_time)
@pytest.mark.parametrize("attack", [ours, foolbox, torchattacks])
def test_twenty_pgd_steps_on_128_samples(benchmark, attack):
    model, data = REPORTED[0].load(MODELS)
    x, y = data.test.take(slice(128))
    found = benchmark.pedantic(
        attack, (model.requires_grad_(False), x, y), rounds=5, warmup_rounds=1
    )
    assert torch.dist(found, x, torch.inf) == pytest.approx(EPS, abs=1e-6)
