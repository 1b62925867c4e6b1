"""The default suite beside AutoAttack, on the same robust models and samples, in one run."""

import torch

import selfhealing as sh
from benchmarks.measure import autoattack_survivors, counted, header, parser, row, wanted
from benchmarks.subjects import REPORTED


def main():
    arguments = parser(__doc__).parse_args()
    columns = ["robust %", "broken by it alone", "forward", "backward", "CPU s", "wall s"]
    header("model", "samples", "clean %", "attack", *columns, "speed-up (CPU, wall)")
    for subject in REPORTED:
        if not wanted(subject.name, arguments.names):
            continue
        model, data = subject.load(arguments.models, arguments.cifar)
        model.to(arguments.device).requires_grad_(False)
        x, y = (t.to(arguments.device) for t in data.test.split(arguments.samples, 0)[0].take())
        with counted(model) as our_cost:
            result = sh.evaluate(model, (x, y), norm=subject.norm, eps=subject.eps)
        with counted(model) as their_cost:
            theirs = autoattack_survivors(model, x, y, subject.norm, subject.eps).cpu()
        ours = torch.tensor(result.samples["robust"].to_numpy())
        gain = f"{their_cost.cpu / our_cost.cpu:.0f}×, {their_cost.wall / our_cost.wall:.0f}×"
        row(
            subject.name,
            len(y),
            f"{100 * result.clean.value:.1f}",
            "AutoAttack",
            *_cells(theirs, ours, their_cost),
            "",
        )
        row("", "", "", "selfhealing", *_cells(ours, theirs, our_cost), gain)
        for finding in result.diagnostics:
            row("", "", "", finding.code)


def _cells(survivors, others, cost):
    robust, alone = 100 * survivors.float().mean(), int((~survivors & others).sum())
    passes = f"{cost.forward:,}", f"{cost.backward:,}"
    return f"{robust:.1f}", alone, *passes, f"{cost.cpu:.1f}", f"{cost.wall:.1f}"


if __name__ == "__main__":
    main()
