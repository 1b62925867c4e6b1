"""The suite beside the two fastest published evaluations, in float32, and a plot of all three.

Each is timed to the moment at which it first reached the peer's final figure, and to its end.
Of our two efforts, the one that gets there sooner counts, and the end is that of the default one.
`--outside` also holds ZhengyuZhao/Targeted-Transfer, for the photographs at 224 pixels.
"""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

import selfhealing as sh
from benchmarks.fast_attacks import adaptive_auto, minimum_margin
from benchmarks.measure import header, parser, progress, row, seconds_to, wanted
from benchmarks.real_sizes import nips_photographs
from benchmarks.subjects import FAST_FGSM, REPORTED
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


def main():
    options = parser(__doc__)
    options.add_argument("--outside", type=Path, required=True, help="the folder of others' code")
    given = options.parse_args()
    figure = Figure(figsize=(11, 6), layout="constrained")
    header(
        *("model", "peer", "its %", "our %", "its CPU s to its %", "ours to that", "speed-up"),
        *("its CPU s in all", "ours in all"),
    )
    for place, (title, model, x, y, eps) in enumerate(cases(given.outside), 1):
        if not wanted(title, given.names):
            continue
        axes = figure.add_subplot(2, 3, place)
        model.requires_grad_(False)
        quick, standard = (
            progress(model, (x, y), eps=eps, effort=effort)[1] for effort in ("quick", "standard")
        )
        curves = {"selfhealing, quick": quick, "selfhealing": standard}
        for name, attack in PEERS.items():
            peer = curves[name] = attack(given.outside, model, x, y, eps)
            final = min(robust for _, robust in peer)
            theirs, mine = seconds_to(final, peer), seconds_to(final, quick + standard)
            row(
                *(title, name, f"{100 * final:.1f}", f"{100 * standard[-1][1]:.1f}"),
                f"{theirs:.1f}",
                *((f"{mine:.1f}", f"{theirs / mine:.1f}×") if mine else ("never", "")),
                *(f"{points[-1][0]:.1f}" for points in (peer, standard)),
            )
        for name, points in curves.items():
            seconds, robust = zip(*points, strict=True)
            look = {"markersize": 3} if name in PEERS else {"markersize": 5, "zorder": 3}
            axes.plot(seconds, [100 * value for value in robust], "o-", label=name, **look)
        axes.set(xscale="log", title=title, xlabel="CPU seconds", ylabel="robust accuracy %")
        axes.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    if not given.names:
        figure.savefig(Path(__file__).parents[1] / "docs/images/fast-attacks.png", dpi=100)


if __name__ == "__main__":
    main()
