"""The time of a healed pass on the published ResNet-20, which training doesn't change.

Feedback's dead band is set so that it takes all inputs for damaged ones, or none, or the 8% of
clean inputs that a default fit lets through. A traced graph does the same work for each of these.
Plain and healed passes are timed in turn, so that the machine's changing load falls on both.
"""

import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import onnxruntime
import torch

import selfhealing as sh
from benchmarks.measure import header, parser, row, wanted
from benchmarks.resnet_healing import cifar, resnet
from selfhealing.harness.core.stats import time_ratio
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.rollout import bind

SIZES, SHARES, SECONDS = (64, 1), (1, 0.08, 0), 6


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


def ratio(engine, healed, x, controlled):
    """The healed pass's time over the plain one's, both run by `engine`."""
    torch.compiler.reset()
    run, plain = (partial(ENGINES[engine](each), x) for each in (healed, healed.model))
    # A controller that does nothing would be timed as free.
    changes = (run() - plain()).abs().amax(1)
    assert (changes > (0 if engine == "eager" else 1e-4)).sum() == controlled
    return f"{time_ratio(run, plain, SECONDS):.2f}"


def main():
    names, data = parser(__doc__).parse_args().names, cifar().train.take(slice(200))
    warnings.simplefilter("ignore")
    hardened = sh.heal(model := resnet(), data, eps=2 / 255, minutes=0.05, max_drop=0.9)
    feedback = sh.heal(model, data, trainer={"samples": 64}, max_drop=0.9)
    torch.set_grad_enabled(False)
    shares = (f"feedback on {share:.0%}" for share in SHARES)
    header("engine", "batch", "fitted against a threat", *shares)
    for engine in (each for each in ENGINES if wanted(each, names)):
        for size in SIZES:
            x, _ = cifar().test.take(slice(size))
            cells = [ratio(engine, hardened, x, size)]
            for share in SHARES:
                if share == 1 or (engine == "eager" and (size > 1 or share == 0)):
                    control_so_many(feedback, x, count := round(size * share))
                    cells.append(ratio(engine, feedback, x, count))
                else:
                    cells.append("")
            row(engine, size, *cells)


if __name__ == "__main__":
    main()
