"""The suite beside the two fastest published evaluations, in float32, and a plot of all three.

A peer's time is that at which it first reached its final figure. Ours is for the least `effort`
that gives that figure or a lower one. `--outside` also holds ZhengyuZhao/Targeted-Transfer, whose
photographs the model at 224 pixels gets.
"""

import time
from pathlib import Path
from unittest import mock

from matplotlib.figure import Figure

import selfhealing as sh
from benchmarks.fast_attacks import adaptive_auto, minimum_margin
from benchmarks.measure import header, parser, row, wanted
from benchmarks.real_sizes import nips_photographs
from benchmarks.subjects import FAST_FGSM, REPORTED
from selfhealing._internal.torch import fast
from selfhealing.api.scores import class_scores

SUBJECTS = [FAST_FGSM, *REPORTED[-3:]]
LARGE, PHOTOGRAPHS = "microsoft/resnet-18", 25
PEERS = {"Adaptive Auto Attack": adaptive_auto, "minimum-margin attack": minimum_margin}


def cases(outside):
    """Yield each model's name, the model, its samples, their labels and the budget."""
    for subject in SUBJECTS:
        model, data = subject.load()
        yield subject.name, model, *subject.test(data), subject.eps
    model, (pictures, labels) = sh.pretrained(LARGE).eval(), nips_photographs(outside, PHOTOGRAPHS)
    model.register_forward_hook(lambda _module, _inputs, output: class_scores(output))
    yield f"{LARGE} at 224 pixels", model, pictures / 255, labels, 0.25 / 255


def ours(model, x, y, eps):
    points = []
    for effort in ("quick", "standard"):
        start = time.process_time()
        with mock.patch.object(fast, "has_bfloat16", return_value=False):
            robust = sh.evaluate(model, (x, y), eps=eps, effort=effort).robust.value
        points.append((time.process_time() - start, robust))
    return points


def seconds_to(robust, points):
    return min((seconds for seconds, value in points if value <= robust + 1e-4), default=None)


def main():
    options = parser(__doc__)
    options.add_argument("--outside", type=Path, required=True, help="the folder of others' code")
    given = options.parse_args()
    figure = Figure(figsize=(11, 6), layout="constrained")
    header("model", "peer", "its %", "its CPU s", "our CPU s to that", "speed-up", "our final %")
    for place, (title, model, *problem) in enumerate(cases(given.outside), 1):
        if not wanted(title, given.names):
            continue
        axes, case = figure.add_subplot(2, 3, place), (model.requires_grad_(False), *problem)
        curves = {"selfhealing": (own := ours(*case))}
        for name, attack in PEERS.items():
            curves[name] = attack(given.outside, *case)
            final = min(robust for _, robust in curves[name])
            theirs, mine = seconds_to(final, curves[name]), seconds_to(final, own)
            cells = (f"{mine:.1f}", f"{theirs / mine:.1f}×") if mine else ("never", "")
            row(
                title,
                name,
                f"{100 * final:.1f}",
                f"{theirs:.1f}",
                *cells,
                f"{100 * own[-1][1]:.1f}",
            )
        for name, points in curves.items():
            seconds, robust = zip(*points, strict=True)
            axes.plot(seconds, [100 * value for value in robust], "o-", markersize=3, label=name)
        axes.set(xscale="log", title=title, xlabel="CPU seconds", ylabel="robust accuracy %")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    if not given.names:
        figure.savefig(Path(__file__).parents[1] / "docs/images/fast-attacks.png", dpi=100)


if __name__ == "__main__":
    main()
