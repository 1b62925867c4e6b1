"""The published ResNet-20 on CIFAR-10: controllers beside fine-tuning of all its weights.

The last 1,000 training images are never fitted on. `--tune` judges on those, by a
short PGD; without it, the judge is the default suite on test images. Time is the process's CPU
time, so that two fits get equal work on a shared machine.
"""

import json
import sys
import time
from functools import cache
from unittest import mock

import safetensors.torch
import torch

import selfhealing as sh
from benchmarks.measure import autoattack_survivors, header, parser, percent, row
from benchmarks.subjects import Published
from selfhealing._internal.registry.lookup import build
from selfhealing._internal.torch.state import seeded
from selfhealing.api.data import Samples, Splits
from selfhealing.harness.core.storage import Record
from selfhealing.plugins.trainers import erm
from selfhealing.plugins.trainers.held_out import checked

VALIDATION, MINUTES = 1000, 4
MORE_CLEAN = {"clean_share": 0.4}
FITS = {
    "healed": {},
    "healed, more clean": {"trainer": MORE_CLEAN},
    "healed, larger": {"embedding": {"name": "residual", "size": 0.3}},
    "healed, by feedback": {"controller": "feedback"},
    "healed, by TRADES": {"trainer": {"name": "trades"}},
    "with-projection": {"embedding": {"name": "residual", "subspace": 0.99}},
    "projection-alone": {"embedding": {"name": "pca", "variance": 0.99, "over": "features"}},
}
ALL_WEIGHTS = {"name": "guarded-at", "learning_rate": 0.003, "epochs": 200}
FINE_TUNINGS = {"all-weights": ALL_WEIGHTS, "all-weights, more clean": ALL_WEIGHTS | MORE_CLEAN}


def resnet():
    return Published("resnet20/resnet20-12fca82f.th", "linf", 0, 0).load()[0]


@cache
def cifar():
    return build("dataset", "cifar10").load()


def fit(name, model, train, threat, minutes, trainer):
    if name == "none":
        return model, {}
    if name in FINE_TUNINGS:
        options = {**FINE_TUNINGS[name], **threat, "minutes": minutes, **trainer}
        with seeded(0):
            return model, build("trainer", options).train(model, Splits(train, train, ()))
    options = FITS[name] | {"trainer": FITS[name].get("trainer", {}) | trainer or None}
    healed = sh.heal(model, train, **threat, minutes=minutes, **options)
    return healed, dict(healed.recipe.tuning)


def kept(name, path, make):
    """What `make` fits, from `path` if an earlier call has left it there."""
    model = resnet()
    if path and path.exists():
        if name in FITS:
            return sh.load(path, model)
        model.load_state_dict(safetensors.torch.load_file(path))
        return model
    start = time.process_time()
    with mock.patch.object(erm, "monotonic", time.process_time):
        model, report = make(model)
    print(
        f"{name} was fitted in {time.process_time() - start:.0f} CPU s: {report}", file=sys.stderr
    )
    if path and name in FITS:
        sh.save(model, path)
    elif path:
        Record(model.state_dict()).write(path)
    return model


def main():
    options = parser(__doc__)
    options.add_argument("--eps", type=float, default=2, help="in 255ths")
    options.add_argument("--minutes", type=float, default=MINUTES)
    options.add_argument("--fit-samples", type=int)
    options.add_argument("--trainer", type=json.loads, default={}, help="options, as JSON")
    options.add_argument("--tune", action="store_true")
    options.add_argument("--effort", default="standard")
    options.add_argument("--attacks", type=json.loads, help="a JSON list, in place of the suite")
    options.add_argument("--confirm", type=int, default=0, help="samples for AutoAttack")
    healings = (name for name in FITS if name.startswith("healed"))
    options.set_defaults(names=["none", *FINE_TUNINGS, *healings])
    given = options.parse_args()
    train, test = cifar().train, cifar().test
    if not given.tune:
        header("method", "trained weights", "clean %", "oblivious %", "robust %")
    train, validation = train.part(slice(-VALIDATION)), train.part(slice(-VALIDATION, None))
    train, threat = train.part(slice(given.fit_samples)), {"norm": "linf", "eps": given.eps / 255}
    for name in given.names:
        path = given.models / f"resnet20-{name}-{given.eps:g}-{given.minutes:g}.safetensors"
        model = kept(
            name,
            None if given.tune or name == "none" else path,
            lambda model, name=name: fit(name, model, train, threat, given.minutes, given.trainer),
        )
        if not given.samples:
            continue
        x, y = (validation if given.tune else test).take(slice(given.samples))
        if given.tune:
            row(name, given.trainer, *short_pgd(model, x, y, threat))
            continue
        result = sh.evaluate(model, (x, y), **threat, effort=given.effort, attacks=given.attacks)
        print(name, result, sep="\n", file=sys.stderr)
        trained = model.law if name in FITS else model
        weights = sum(each.numel() for each in trained.parameters()) * (name != "none")
        row(name, f"{weights:,}", *map(percent, (result.clean, result.oblivious, result.robust)))
        if count := given.confirm:
            theirs = autoattack_survivors(model, x[:count], y[:count], **threat)
            ours = torch.tensor(result.samples["robust"].to_numpy()[:count])
            row("", f"of {count}: ours {ours.sum()}, AutoAttack {theirs.sum()}")
            row("", f"both {(ours & theirs).sum()}")


def short_pgd(model, x, y, threat):
    attack = build("trainer", {"name": "guarded-at", "steps": 1, **threat})
    samples = Samples.of(x, y)
    found = checked(model, samples.batches(32), attack, Splits(samples, samples, ()))
    return f"clean {found.clean:.1%}", f"PGD-4 {found.attacked:.1%}"


if __name__ == "__main__":
    main()
