"""Feedback beyond the headline: `detect`, left-out disturbances, short signals
and a vision transformer. Controllers are kept in `--models`, so a second call fits none again.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn

import selfhealing as sh
from benchmarks.common_corruptions import KINDS, answers, cifar, corrupted, fitted
from benchmarks.measure import header, parser, row, wanted
from benchmarks.resnet_healing import resnet
from selfhealing.plugins.threats.common_corruptions import FAMILIES

RESEMBLING = {
    "noise": ("noise", "overlay", "outliers", "interference"),  # an overlay can be fine specks
    "blur": ("lowpass", "kernel", "smear"),
    "weather": ("overlay", "tone", "marks"),
    "digital": ("tone", "warp", "sparsify", "lowpass", "cells", "rounding"),
}
SHORT = {"trainer": {"samples": 6000}, "max_drop": 0.05}
"""A sixth of the default training, which would seldom keep within the default allowance."""


def healed(path, model, data, **options):
    if not path.exists():
        sh.save(sh.heal(model, data, **options), path)
    return sh.load(path, model)


def accuracy(model, inputs, labels):
    return 100 * float(answers(model, inputs, 64).eq(labels).double().mean())


@torch.no_grad()
def detection(given, images):
    model = fitted("feedback", given.models)

    def flagged(x):
        return 100 * float(torch.cat([*map(model.detect, x.split(64))]).le(0.05).double().mean())

    found = {kind: flagged(images[kind]) for kind in KINDS}
    header("clean, 2,000 images", *FAMILIES, "mean")
    means = (np.mean([found[kind] for kind in kinds]) for kinds in (*FAMILIES.values(), KINDS))
    row(*(f"{each:.1f}" for each in (flagged(cifar().test.take(slice(2000))[0]), *means)))


def left_out(given, images):
    header("family", "undefended", "left out", "clean")
    for family, kinds in FAMILIES.items():
        x, y = torch.cat([images[kind] for kind in kinds]), images["labels"]
        path = given.models / f"resnet20-left-out-{family}.safetensors"
        disturbances = {"name": "disturbances", "without": RESEMBLING[family]}
        train = cifar().train.part(slice(6000))
        model = healed(path, resnet(), train, disturbances=disturbances, **SHORT)
        both = [accuracy(each, x, y.repeat(len(kinds))) for each in (model.model, model)]
        row(family, *(f"{each:.1f}" for each in (*both, accuracy(model, images["clean"], y))))


def signals(given, _images):
    def block(before):
        return nn.Conv1d(before, 16, 5, padding=2), nn.BatchNorm1d(16), nn.ReLU()

    rows = [each for each in given.power.read_text().splitlines() if each[:1] not in "#@"]
    table = torch.tensor(np.loadtxt([each.replace(":", ",") for each in rows], delimiter=","))
    series, classes = table[:, None, :-1].float(), table[:, -1].long() - 1
    train, x, y = (series[:700], classes[:700]), series[700:], classes[700:]
    torch.manual_seed(0)
    model = nn.Sequential(*block(1), *block(16), *block(16), nn.Flatten(), nn.Linear(16 * 24, 2))
    sh.train(model, train)
    both = model.eval(), healed(given.models / "power.safetensors", model, train, max_drop=0.05)
    faults = {
        "clean": x,
        "noise of 0.5": x + 0.5 * torch.randn_like(x),
        "half the gain": x / 2,
        "offset of 1.5": x + 1.5,
        "an hour late": x.roll(1, 2),
        "clipping at 0.5": x.clamp(-0.5, 0.5),
    }
    header("fault", "undefended", "feedback")
    for name, each in faults.items():
        row(name, *(f"{100 * one(each).argmax(1).eq(y).double().mean():.1f}" for one in both))


def transformer(given, _images):
    files = sorted(given.imagenet.glob("n*.JPEG"))  # one for each class, in the classes' order
    assert len(files) == 1000
    pictures = [ImageOps.fit(Image.open(each).convert("RGB"), (224, 224)) for each in files]
    x, y = torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2) / 255, torch.arange(1000)
    model, test = sh.pretrained("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"), y % 20 == 0
    path = given.models / "vit-tiny.safetensors"
    model = healed(path, model, (x[~test], y[~test]), max_drop=0.05)
    kinds = ["gaussian_noise", "defocus_blur", "fog", "contrast", "jpeg_compression"]
    threat = {"name": "common-corruptions", "corruptions": kinds, "severities": [5]}
    result = sh.evaluate(model, (x[test], y[test]), threat=threat)
    print(result, result.baseline.by_corruption, result.by_corruption, sep="\n")


PARTS = {
    "detect": detection,
    "left-out": left_out,
    "signals": signals,
    "transformer": transformer,
}


def main():
    options = parser(__doc__)
    options.add_argument("--corrupted", type=Path, help="the file that keeps the corrupted images")
    options.add_argument("--power", type=Path, help="ItalyPowerDemand_TEST.ts, from sktime")
    options.add_argument("--imagenet", type=Path, help="EliSchwartz/imagenet-sample-images")
    given = options.parse_args()
    kept = given.corrupted or given.models / f"cifar10-c-{given.samples}.pt"
    images = corrupted(kept, given.samples)
    for name, part in PARTS.items():
        if wanted(name, given.names):
            print(f"\n{name}\n", flush=True)
            part(given, images)


if __name__ == "__main__":
    main()
