"""The published ResNet-20 on one stream: the 15 corruptions at severity 5, and then clean images.

No method is told when the corruption changes. Each stretch has the same test images, in an order of
its own, or sorted by class. The baselines have the options of `benchmarks.common_corruptions`, or a
lower rate, and each cell is the better of those.
"""

import warnings

import torch

import selfhealing as sh
from benchmarks.common_corruptions import KINDS, corrupted
from benchmarks.measure import header, parser, row, wanted
from benchmarks.monitor_alarms import CLEAN, images, laid_out
from benchmarks.monitor_baselines import SAR
from benchmarks.resnet_healing import cifar, resnet
from selfhealing._internal.registry.defences import defended
from selfhealing._internal.registry.lookup import build

STREAMS = {"batch 64": (64, False), "batch 1": (1, False), "classes in runs, batch 64": (64, True)}


def defence(name, **options):
    return defended(build("defence", {"name": name, **options}), resnet(), cifar(), 0)


def methods(size, in_runs):
    """Yield each method's name, and the function that makes it, once for each of its options."""
    priors = (4, 64) if in_runs else (4,)
    yield "none", resnet
    for prior in priors:
        yield "batch-norm", lambda prior=prior: defence("batch-norm", prior=prior)
    for rate in (2e-5,) if size == 1 else (1e-3,) if in_runs else (1e-2, 1e-3):
        yield "Tent", lambda rate=rate: defence("tent", learning_rate=rate, prior=priors[-1])
    yield "SAR", lambda: SAR(resnet(), 10, 1e-3 * size / 64, priors[-1])
    clean = tuple(part[CLEAN] for part in images())
    yield "monitor", lambda: sh.Monitor(resnet(), clean, auto_heal=True)


@torch.no_grad()
def main():
    given = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    sets = corrupted(given.models / f"cifar10-c-{given.samples}.pt", given.samples)
    labels = sets["labels"]
    header("stream", "none", "batch-norm", "Tent", "SAR", "monitor")
    for stream, (size, in_runs) in STREAMS.items():
        if not wanted(stream, given.names):
            continue
        torch.manual_seed(0)
        orders = {kind: torch.randperm(len(labels)) for kind in (*KINDS, "clean")}
        if in_runs:
            orders = {
                kind: rows[labels[rows].argsort(stable=True)] for kind, rows in orders.items()
            }
        x = laid_out(torch.cat([sets[kind][rows] for kind, rows in orders.items()]))
        y, best = labels[torch.cat([*orders.values()])], {}
        for name, make in methods(size, in_runs):
            model = make()
            right = torch.cat([model(batch).argmax(1) for batch in x.split(size)]).eq(y).float()
            print(name, [round(100 * float(part.mean())) for part in right.chunk(len(orders))])
            figures = 100 * float(right.mean()), 100 * float(right[-len(labels) :].mean())
            best[name] = max(best.get(name, figures), figures)
        model.report(given.models / f"{stream}.html", overwrite=True)
        row(stream, *(f"{whole:.1f} ({clean:.1f})" for whole, clean in best.values()))


if __name__ == "__main__":
    main()
