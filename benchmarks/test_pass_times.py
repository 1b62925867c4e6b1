"""The time of a healed pass on the published ResNet-20, which training doesn't change.

Feedback's dead band is set so that it takes every input for a damaged one, or for a clean one.
"""

import time

import onnxruntime
import pytest
import torch

import selfhealing as sh
from benchmarks.resnet_healing import cifar, resnet
from selfhealing.harness.healing.healed import Healed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BRIEF = {
    "fitted against a threat": {"eps": 2 / 255, "minutes": 0.05, "max_drop": 0.9},
    "feedback, damaged inputs": {"trainer": {"samples": 64}, "max_drop": 0.9},
    "feedback, clean inputs": {"trainer": {"samples": 64}, "max_drop": 0.9},
}


@pytest.fixture(scope="module")
def models():
    data = cifar().train.take(slice(200))
    healed = {name: sh.heal(resnet(), data, **options) for name, options in BRIEF.items()}
    healed["feedback, damaged inputs"].law.dead_band.edge.fill_(-torch.inf)
    healed["feedback, clean inputs"].law.dead_band.edge.fill_(torch.inf)
    return {"plain": resnet(), **healed}


def in_onnx_runtime(model, x, file):
    if isinstance(model, Healed):
        sh.export(model, file, x)
    else:
        torch.onnx.export(model, (x,), file, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    feed = session.get_inputs()[0].name
    return lambda batch: torch.from_numpy(session.run(None, {feed: batch.numpy()})[0])


ENGINES = {
    "eager": lambda model, *_: model,
    "compiled": lambda model, *_: torch.compile(model, dynamic=False),
    "ONNX": in_onnx_runtime,
}


@pytest.mark.benchmark(timer=time.process_time)
@pytest.mark.parametrize("name", ["plain", *BRIEF])
@pytest.mark.parametrize("size", [64, 1])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_pass(benchmark, models, engine, size, name, tmp_path):
    benchmark.group, benchmark.extra_info["name"] = f"{engine}, batch of {size}", name
    model, (x, _) = models[name], cifar().test.take(slice(size))
    torch.compiler.reset()
    with torch.no_grad():
        run = ENGINES[engine](model, x, tmp_path / "model.onnx")
        scores = benchmark.pedantic(run, (x,), rounds=20 + 200 // size, warmup_rounds=2)
        if isinstance(model, Healed):  # a controller that does nothing would be timed as free
            assert torch.allclose(scores, model.model(x), atol=1e-4) == ("clean" in name)
            if engine == "eager":  # the others order their arithmetic differently
                assert torch.equal(scores, model.model(x)) == ("clean" in name)
