"""Draw the README's picture, with the ResNet-50's controller that `benchmarks.real_sizes` fits.

The photographs come with scikit-image, and are CC0: the cat is Stefan van der Walt's, and the
coffee Rachel Michetti's. They and their damage were picked as cases that recover.
"""

from argparse import Namespace
from importlib.resources import files
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks import real_sizes
from benchmarks.measure import parser
from selfhealing.api.data import Samples
from selfhealing.api.scores import class_scores
from selfhealing.plugins.threats.common_corruptions import CommonCorruptions

CASES = [("coffee.png", "contrast"), ("chelsea.png", "impulse_noise")]
NAMES = (files("selfhealing.harness.inputs") / "imagenet_classes.txt").read_text().splitlines()


def damaged(file, kind):
    clean = real_sizes.as_batch(real_sizes.read([files("skimage.data") / file], 224))
    threat = CommonCorruptions(corruptions=(kind,), severities=(5,))
    (copies,) = threat.sets(Samples.of(clean, torch.zeros(1)), 0)
    return copies.samples.take()[0]


def answer(model, picture):
    return NAMES[class_scores(model(picture)).argmax()].partition(" ")[2].split(",")[0]


@torch.no_grad()
def main():
    options = parser(__doc__)
    options.add_argument("--outside", type=Path, required=True, help="the folder of others' data")
    given = options.parse_args()
    study = real_sizes.Study(Namespace(outside=given.outside, models=given.models, model=None))
    healed = study.healed("ResNet-50", "default")[0]
    figure = Figure(figsize=(9, 2.75), layout="constrained")
    for part, case in zip(figure.subfigures(1, len(CASES), wspace=0.06), CASES, strict=True):
        picture = damaged(*case)
        shown = {
            f"ResNet-50 says\n{answer(healed.model, picture)}": picture,
            f"healed, it says\n{answer(healed, picture)}": healed.corrected(picture).after,
        }
        for axes, (title, pixels) in zip(part.subplots(1, 2), shown.items(), strict=True):
            axes.imshow(pixels[0].permute(1, 2, 0).clamp(0, 1))
            axes.set_title(title)
            axes.axis("off")
    figure.savefig(Path(__file__).parents[1] / "docs/images/photographs.jpg", dpi=110)


if __name__ == "__main__":
    main()
