"""The time of a healed pass on the published ResNet-20, which training doesn't change."""

import time

import pytest
import torch

import selfhealing as sh
from benchmarks.resnet_healing import cifar, resnet
from selfhealing.harness.healing.healed import Healed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BRIEF = {
    "fitted against a threat": {"eps": 2 / 255, "minutes": 0.05, "max_drop": 0.9},
    "feedback": {"trainer": {"samples": 64}, "max_drop": 0.9},
    "feedback, inside its dead band": {"trainer": {"samples": 64}, "max_drop": 0.9},
}


@pytest.fixture(scope="module")
def models():
    data = cifar().train.take(slice(200))
    healed = {name: sh.heal(resnet(), data, **options) for name, options in BRIEF.items()}
    healed["feedback"].law.dead_band.edge.fill_(-torch.inf)
    healed["feedback, inside its dead band"].law.dead_band.edge.fill_(torch.inf)
    return {"plain": resnet(), **healed}


@pytest.mark.benchmark(timer=time.process_time)
@pytest.mark.parametrize("name", ["plain", *BRIEF])
@pytest.mark.parametrize("size", [64, 1])
def test_a_pass(benchmark, models, size, name):
    benchmark.group, benchmark.extra_info["name"] = f"batch of {size}", name
    model, (x, _) = models[name], cifar().test.take(slice(size))
    with torch.no_grad():
        scores = benchmark.pedantic(model, (x,), rounds=20 + 200 // size, warmup_rounds=2)
        if isinstance(model, Healed):  # a controller that does nothing would be timed as free
            assert torch.equal(scores, model.model(x)) == ("dead band" in name)
