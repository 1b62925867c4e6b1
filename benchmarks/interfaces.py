"""The CPU time of every public call and command, on a small input and on a large one.

The small input is the digits under a small network, or 2,000 rows of Adult. The large one is
10,000 CIFAR-10 images under the published ResNet-20, or all of Adult. Attacks and `verify` take a
fiftieth of the images, and feedback has no time limit. A command's time includes Python's start.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from sklearn.linear_model import LogisticRegression

import selfhealing as sh
from benchmarks.measure import header, parser, row, wanted
from benchmarks.requirements_fairlearn import table
from benchmarks.resnet_healing import cifar
from selfhealing._internal.registry.lookup import build
from selfhealing.plugins.models.resnet20 import published_resnet20

PARITY = [{"name": "demographic-parity", "level": 0.05}]
ROUNDED, PCA = {"name": "rounding", "bits": 3}, {"name": "pca", "variance": 0.99}
MODEL = "--model benchmarks.interfaces:{network} --weights model.safetensors --data data.npz"
ROUNDED_MODEL = MODEL.replace("model.safetensors", "rounded.safetensors")
COMMANDS = {
    "evaluate": f"evaluate {MODEL} --out plain",
    "evaluate --eps": f"evaluate {MODEL} --eps 2/255 --samples {{few}} --out attacked",
    "heal --reference": f"heal {ROUNDED_MODEL} --reference model.safetensors --out c.safetensors",
    "save-reference": f"save-reference {MODEL} --out stored.safetensors",
    "monitor": f"monitor {MODEL} new.npy",
    "report": "report plain attacked --out both.html",
    "audit": "audit rows.csv --group sex --require demographic-parity=0.5 --out rows.html",
}
WITHOUT_INPUT = (
    *("--help", "list", "show digits", "plugins", "new attack mine", "check pgd"),
    *("run digits", "export runs/digits --out digits.onnx", "verify"),
)


def small_network():
    layers = torch.nn.Flatten(), torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
    return torch.nn.Sequential(*layers)


def cpu_seconds():
    return sum(os.times()[:4])


def command(words, folder):
    """Run it. Exit status 1 is a finding, such as an alarm, and no failure."""
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    call = [Path(sys.executable).with_name("selfhealing"), *shlex.split(words)]
    settings = {"PYTHONPATH": paths, "SELFHEALING_CACHE": str(folder / "cache")}
    done = subprocess.run(call, cwd=folder, env=os.environ | settings, capture_output=True)
    assert done.returncode < 2 and b"Traceback" not in done.stderr, done.stderr.decode()


def on_pictures(model, x, y, folder):
    """Yield each call's name and the call. The caller sends back what it returned."""
    few = x[: max(100, len(x) // 50)], y[: max(100, len(x) // 50)]
    yield "a plain pass", torch.no_grad()(lambda: [model(part) for part in x.split(64)])
    yield "evaluate", lambda: sh.evaluate(model, (x, y))
    yield "evaluate, under noise", lambda: sh.evaluate(model, (x, y), threat="gaussian-noise")
    yield "evaluate, under attack", lambda: sh.evaluate(model, few, eps=2 / 255)
    rounded = yield "with_fault", lambda: sh.with_fault(model, ROUNDED)
    yield "heal, from a reference", lambda: sh.heal(rounded, (x, y), reference=model)
    yield "save_reference", lambda: sh.save_reference(model, x, folder / "reference.safetensors")
    subspace = yield "heal, by subspaces", lambda: sh.heal(model, (x, y), embedding=PCA)
    yield "verify", lambda: sh.verify(subspace, few[0])
    healed = yield "heal", lambda: sh.heal(model, (x, y))
    yield "detect", lambda: healed.detect(x)
    yield "save", lambda: sh.save(healed, folder / "controller.safetensors")
    yield "load", lambda: sh.load(folder / "controller.safetensors", model)
    yield "export to .pt2", lambda: sh.export(healed, folder / "healed.pt2", x[:2])
    yield "export to ONNX", lambda: sh.export(healed, folder / "healed.onnx", x[:2])
    monitor = yield "Monitor", lambda: sh.Monitor(model, (x, y))
    yield "monitor(x)", torch.no_grad()(lambda: [monitor(0.4 + part / 5) for part in x.split(64)])
    yield "monitor.status", monitor.status
    yield "monitor.heal", monitor.heal
    yield "monitor.report", lambda: monitor.report(folder / "stream.html")


def on_rows(rows, y, folder):
    def estimator(**options):
        return sh.ConstrainedClassifier(PARITY, groups="sex", **options)

    fitted = yield "ConstrainedClassifier.fit", lambda: estimator().fit(rows, y)
    predicted = yield "predict", lambda: fitted.predict(rows)
    fitted.save(folder / "estimator.safetensors")
    yield "load_models", lambda: sh.load_models(folder / "estimator.safetensors")
    audit = yield "audit", lambda: sh.audit(y, predicted, rows["sex"], PARITY, features=rows)
    yield "audit.report", lambda: audit.report(folder / "audit.html")
    numbers = rows.select_dtypes("number")
    numbers = ((numbers - numbers.mean()) / numbers.std()).assign(sex=rows["sex"].cat.codes)
    own, levels = estimator(estimator=LogisticRegression()), [0.02, 0.05, 0.1]
    yield "price_curve, at three levels", lambda: sh.price_curve(own, numbers, y, levels=levels)
    tensors = torch.tensor(numbers.to_numpy()).float(), torch.tensor(y), rows["sex"].to_numpy()
    yield "train", lambda: sh.train(torch.nn.Linear(numbers.shape[1], 2), tensors, PARITY)
    rows.assign(label=y, prediction=predicted).to_csv(folder / "rows.csv", index=False)


def by_command(network, model, x, y, folder):
    np.savez(folder / "data.npz", x=x.numpy(), y=y.numpy())
    np.save(folder / "new.npy", x.flip(2).numpy())
    for name, each in {"model": model, "rounded": sh.with_fault(model, ROUNDED)}.items():
        safetensors.torch.save_file(each.state_dict(), folder / f"{name}.safetensors")
    for name, words in COMMANDS.items():
        filled = words.format(network=network.__name__, few=max(100, len(x) // 50))
        yield f"selfhealing {name}", lambda filled=filled: command(filled, folder)


def timed(calls):
    """Run the calls of a generator like `on_pictures`, and yield each one's name and CPU time."""
    result = None
    while True:
        try:
            name, call = calls.send(result)
        except StopIteration:
            return
        start, result = cpu_seconds(), call()
        print(name, f"{(seconds := cpu_seconds() - start):.2f}", file=sys.stderr, flush=True)
        yield name, f"{seconds:.2f}" if seconds < 10 else f"{seconds:.0f}"


def column(size, folder):
    rows, labels = table("adult")
    if size == "small":
        network, (x, y) = small_network, build("dataset", "digits").load().train.take()
        sh.train(model := network(), (x, y), learning_rate=0.01)
        rows, labels = rows[:2000], labels[:2000]
    else:
        network, (x, y) = published_resnet20, cifar().test.take()
        model = network()
    yield from timed(on_pictures(model.eval(), x, y, folder))
    yield from timed(on_rows(rows, labels, folder))
    yield from timed(by_command(network, model, x, y, folder))
    if size == "small":
        for words in WITHOUT_INPUT:
            call = f"selfhealing {words.split(' --out')[0]}", lambda w=words: command(w, folder)
            yield from timed(each for each in [call])


def main():
    names, columns = parser(__doc__).parse_args().names, {}
    warnings.simplefilter("ignore", UserWarning)
    torch.manual_seed(0)
    for size in (size for size in ("small", "large") if wanted(size, names)):
        with tempfile.TemporaryDirectory() as folder:
            columns[size] = dict(column(size, Path(folder)))
    header("call", *(f"{size}, CPU s" for size in columns))
    for name in next(iter(columns.values())):
        row(name, *(each.get(name, "") for each in columns.values()))


if __name__ == "__main__":
    main()
