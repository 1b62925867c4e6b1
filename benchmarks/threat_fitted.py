"""Fashion-MNIST at Linf 0.1 on one frozen CNN: controllers beside adversarial training.

Fitted weights are kept in the models folder with the time that they took, so each part runs once.
"""

import json
import time

import torch

import selfhealing as sh
from benchmarks.measure import autoattack_survivors, header, parser, row, wanted
from benchmarks.overhead import overhead
from benchmarks.subjects import CNN, Subject
from selfhealing._internal.registry.lookup import build
from selfhealing.harness.core.storage import Record
from selfhealing.harness.robustness.figures import three_numbers
from selfhealing.harness.training.cache import prepared_model

BASE = Subject("fashion-mnist", CNN, "erm", "linf", 0.1, epochs=4)
THREAT = {"norm": "linf", "eps": 0.1}
CONTROLLERS = {
    "threat-fitted": {"threat": THREAT, "trainer": "pgd-at"},
    "clean-fitted": {"embedding": {"name": "fcn", "epochs": 1}, "controller": "greedy"},
}
WHOLE = {"name": "pgd-at", **THREAT, "steps": 3, "clean_share": 0.1, "batch_size": 64, "epochs": 19}


def kept(path, make, save, load):
    """What `make` gives, and the CPU seconds that it took when it was made."""
    timing = path.with_suffix(".json")
    if not timing.exists():
        start = time.process_time()
        save(make(), path)
        timing.write_text(json.dumps(time.process_time() - start))
    return load(path), json.loads(timing.read_text())


def fitted(name, base, data, folder):
    path = folder / f"{name}.safetensors"
    if name in CONTROLLERS:
        return kept(
            path,
            lambda: sh.heal(base, data.train, **CONTROLLERS[name]),
            sh.save,
            lambda p: sh.load(p, base),
        )

    def model(options, trainer):
        return prepared_model(build("model", options), trainer, data, 0, torch.device("cpu"))

    return kept(
        path,
        lambda: model(CNN, build("trainer", WHOLE)),
        lambda trained, p: Record(trained.state_dict()).write(p),
        lambda p: model({**CNN, "weights": p}, None),
    )


def main():
    options = parser(__doc__)
    options.add_argument("--effort", default="thorough")
    options.add_argument("--confirm", type=int, default=200, help="samples for AutoAttack")
    options.add_argument("--picture", help="a file for the bar chart")
    arguments, rows = options.parse_args(), []
    base, data = BASE.load(arguments.models)
    x, y = data.test.split(arguments.samples, 0)[0].take()
    header("defence", "clean", "oblivious", "robust", "fit CPU s", "trained weights", "overhead")
    for name in (n for n in ("none", *CONTROLLERS, "whole-model") if wanted(n, arguments.names)):
        model, seconds = (base, 0) if name == "none" else fitted(name, base, data, arguments.models)
        result = sh.evaluate(model, (x, y), **THREAT, effort=arguments.effort)
        trained = model.law if name in CONTROLLERS else model
        weights = 0 if name == "none" else sum(each.numel() for each in trained.parameters())
        slower = overhead(model, x) if name in CONTROLLERS else 1
        shares = result.clean, result.oblivious or "", result.robust
        row(name, *shares, f"{seconds:.0f}", f"{weights:,}", f"{slower:.2f}×")
        summary = result.summary()
        rows.append(
            {**summary, "name": name, "oblivious": summary["oblivious"] or summary["robust"]}
        )
        for finding in result.diagnostics:
            row("", finding)
        if count := 0 if arguments.no_autoattack else arguments.confirm:
            theirs = autoattack_survivors(model, x[:count], y[:count], **THREAT)
            ours = torch.tensor(result.samples["robust"].to_numpy()[:count])
            both = (ours & theirs).sum()
            row(
                "", f"of {count}: {ours.sum()} survive ours, {theirs.sum()} AutoAttack, {both} both"
            )
    if arguments.picture:
        three_numbers(rows).savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
