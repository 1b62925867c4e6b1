"""The default suite beside AutoAttack, on the same robust models and samples, in one run."""

import selfhealing as sh
from benchmarks.measure import autoattack_survivors, counted, header, parser, row, wanted
from benchmarks.subjects import REPORTED


def main():
    arguments = parser(__doc__).parse_args()
    columns = ["attack", "robust %", "forward", "backward", "CPU s", "wall s"]
    header("model", "clean %", *columns, "speed-up (CPU, wall)")
    for subject in (each for each in REPORTED if wanted(each.name, arguments.names)):
        model, data = subject.load(arguments.models, arguments.cifar)
        model.to(arguments.device).requires_grad_(False)
        x, y = (t.to(arguments.device) for t in data.test.split(arguments.samples, 0)[0].take())
        with counted(model) as ours:
            result = sh.evaluate(model, (x, y), norm=subject.norm, eps=subject.eps)
        clean = f"{100 * result.clean.value:.1f}"
        row(subject.name, clean, "selfhealing", *_cells(result.robust.value, ours), "")
        for finding in result.diagnostics:
            row("", "", finding.code)
        if not arguments.no_autoattack:
            with counted(model) as theirs:
                survivors = autoattack_survivors(model, x, y, subject.norm, subject.eps)
            gain = f"{theirs.cpu / ours.cpu:.0f}×, {theirs.wall / ours.wall:.0f}×"
            row("", "", "AutoAttack", *_cells(survivors.float().mean(), theirs), gain)


def _cells(robust, cost):
    passes = f"{cost.forward:,}", f"{cost.backward:,}"
    return f"{100 * robust:.1f}", *passes, f"{cost.cpu:.1f}", f"{cost.wall:.1f}"


if __name__ == "__main__":
    main()
