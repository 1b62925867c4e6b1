"""The default suite on masked defences, beside an attack built for each and beside AutoAttack."""

import torch
from pyautoattack import AutoAttack

import selfhealing as sh
from benchmarks.measure import header, parser, row, wanted
from benchmarks.subjects import Subject
from benchmarks.zoo import ZOO, accuracy, by_hand
from selfhealing.api.errors import brief

BASE = Subject("digits", {"name": "cnn", "width": 8, "hidden": 32}, "erm", "linf", 0.1, epochs=60)


def main():
    arguments = parser(__doc__).parse_args()
    base, data = BASE.load(arguments.models)
    base.to(arguments.device).requires_grad_(False)
    x, y = (t.to(arguments.device) for t in data.test.split(arguments.samples, 0)[0].take())
    header("defence", "clean %", "selfhealing %", "by hand %", "AutoAttack %", "diagnostics")
    for defence in (each for each in ZOO if wanted(each.__name__, arguments.names)):
        torch.manual_seed(0)
        model = defence(base).eval()
        result = sh.evaluate(model, (x, y), eps=BASE.eps)
        figures = result.clean.value, result.robust.value, by_hand(model, x, y, BASE.eps)
        theirs = "" if arguments.no_autoattack else _autoattack(model, x, y)
        codes = ", ".join(finding.code for finding in result.diagnostics)
        row(defence.__name__, *(f"{100 * each:.1f}" for each in figures), theirs, codes)


def _autoattack(model, x, y):
    version = "rand" if model.random else "standard"
    attack = AutoAttack(model, norm="Linf", eps=BASE.eps, seed=0, version=version, device=x.device)
    try:
        found, _ = attack.run_standard_evaluation(x, y, batch_size=500)
    except RuntimeError as error:
        return "fails: no gradient" if "grad" in str(error) else brief(error)
    return f"{100 * accuracy(model, x, found, y):.1f}"


if __name__ == "__main__":
    main()
