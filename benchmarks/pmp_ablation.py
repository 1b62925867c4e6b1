"""What each part of Table 3.1's system is worth, on the published ResNet-20 at Linf 8/255.

The first rows change the controller of `table-3-1`, which runs or resumes in runs/table-3-1. The
others are short fits under greedy control, which differ from the first of them in one thing each.
"""

import warnings
from pathlib import Path

import torch

import selfhealing as sh
from benchmarks.measure import header, parser, percent, row
from benchmarks.resnet_healing import cifar
from selfhealing._internal.torch.state import seeded
from selfhealing.api.attack import Target
from selfhealing.api.threat import Ball
from selfhealing.harness.core.stats import Share
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.runs.runner import read_experiment, run_experiment
from selfhealing.harness.runs.source import locate
from selfhealing.plugins.attacks.cascade import Cascade
from selfhealing.plugins.controllers.gains import Greedy
from selfhealing.plugins.models.resnet20 import published_resnet20

SHORT = 6000
FITS = {
    f"A fit on {SHORT:,} images, for one epoch": {},
    "The same, with cross-entropy 160 times lighter": {"model_weight": 1 / 160},
    "The same, with `fcn`'s 10,411 weights": {"name": "fcn", "model_weight": 16, "epochs": 2},
}


def variants(path, model):
    whole = sh.load(path, model)
    yield "Table 3.1's system", whole
    for name, count in (("Greedy control, with no solver", 2), ("The same, at the input alone", 1)):
        law = Greedy().restore(whole.law.projections[:count], {})
        yield name, Healed(model, whole.sites[:count], law, whole.recipe)
    data = cifar().train.split(SHORT, 0)[0]
    for name, options in FITS.items():
        fit = {"embedding": {"epochs": 1, **options}, "controller": "greedy"}
        yield name, sh.heal(model, data, preset="paper-pmp", **fit)


def main():
    options = parser(__doc__)
    options.set_defaults(samples=300)
    given, model = options.parse_args(), published_resnet20().requires_grad_(False)
    warnings.simplefilter("ignore", UserWarning)
    x, y = cifar().test.split(given.samples, 0)[0].take()
    with seeded(0):
        found = Cascade(effort="quick").propose(
            Target(model), Ball(eps=8 / 255).around(x, (0, 1)), y
        )
    # As in a run, an image that the undefended model gets wrong is left as it is.
    found = found.where((model(x).argmax(1) == y).view(-1, 1, 1, 1), x)
    run_experiment(read_experiment(locate("table-3-1")), folder := Path("runs/table-3-1"))
    header("controller", "clean %", "on the examples %")
    file = folder / "controllers/vgg-fcn+pmp.safetensors"
    for name, healed in variants(file, model):
        with torch.no_grad():
            clean, attacked = (Target(healed).scores(each).argmax(1) == y for each in (x, found))
        row(name, *(percent(Share.of(each)) for each in (clean, attacked)))


if __name__ == "__main__":
    main()
