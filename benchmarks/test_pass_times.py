"""The time of a healed pass on the published ResNet-20, which training doesn't change.

Feedback's dead band is set so that it takes all inputs for damaged ones, or none, or the 8% of
clean inputs that a default fit lets through. A traced graph does the same work for each of these.
"""

import tempfile
import time
from functools import cache
from pathlib import Path

import onnxruntime
import pytest
import torch

import selfhealing as sh
from benchmarks.resnet_healing import cifar, resnet
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.rollout import bind

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SHARES = {
    "feedback, all controlled": 1,
    "feedback, 8% controlled": 0.08,
    "feedback, none controlled": 0,
}
EVERYWHERE = ["plain", "fitted against a threat", "feedback, all controlled"]
CASES = [
    (engine, size, name)
    for engine in ("eager", "compiled", "ONNX")
    for size in (64, 1)
    for name in (*EVERYWHERE, "feedback, 8% controlled", "feedback, none controlled")
    if name in EVERYWHERE or (engine == "eager" and (size > 1 or not SHARES[name]))
]


@pytest.fixture(scope="module")
def models():
    data = cifar().train.take(slice(200))
    hardened = sh.heal(resnet(), data, eps=2 / 255, minutes=0.05, max_drop=0.9)
    feedback = sh.heal(resnet(), data, trainer={"samples": 64}, max_drop=0.9)
    return {"plain": resnet(), "fitted against a threat": hardened} | dict.fromkeys(
        SHARES, feedback
    )


def control_so_many(healed, x, count):
    """Set the dead band so that `count` of the inputs lie outside it."""
    band = healed.law.dead_band
    oddness = band(healed.law.first_errors(bind(healed.model, healed.sites, [x], {})))
    band.edge.fill_(-torch.inf if count == len(x) else oddness.sort().values[-1 - count] + 1e-4)


@cache
def in_onnx_runtime(model):
    options, (x, _) = onnxruntime.SessionOptions(), cifar().test.take(slice(2))
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        if isinstance(model, Healed):
            sh.export(model, file, x)
        else:
            any_batch = ({0: torch.export.Dim.DYNAMIC},)
            torch.onnx.export(model, (x,), file, dynamic_shapes=any_batch, verbose=False)
        session = onnxruntime.InferenceSession(file, options)
    feed = session.get_inputs()[0].name
    return lambda batch: torch.from_numpy(session.run(None, {feed: batch.numpy()})[0])


ENGINES = {
    "eager": lambda model: model,
    "compiled": lambda model: torch.compile(model, dynamic=False),
    "ONNX": in_onnx_runtime,
}


@pytest.mark.benchmark(timer=time.process_time)
@pytest.mark.parametrize(("engine", "size", "name"), CASES)
def test_a_pass(benchmark, models, engine, size, name):
    benchmark.group, benchmark.extra_info["name"] = f"{engine}, batch of {size}", name
    model, (x, _) = models[name], cifar().test.take(slice(size))
    torch.compiler.reset()
    with torch.no_grad():
        controlled = round(size * SHARES.get(name, 1))
        if name in SHARES:
            control_so_many(model, x, controlled)
        run = ENGINES[engine](model)
        scores = benchmark.pedantic(run, (x,), rounds=20 + 200 // size, warmup_rounds=2)
        if isinstance(model, Healed):  # a controller that does nothing would be timed as free
            rounding = 0 if engine == "eager" else 1e-4
            assert ((scores - model.model(x)).abs().amax(1) > rounding).sum() == controlled
