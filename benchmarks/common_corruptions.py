"""The published ResNet-20 on CIFAR-10 under the 15 common corruptions at severity 5.

Each method answers on each image once, in three kinds of stream. One that adapts starts afresh on
each corruption, and keeps its state all through the mixed stream. The baselines' options were
chosen for each kind of stream on twelve other corruptions of training images. Corrupted images,
fitted weights and answers are kept in `--models`, so a second call goes on where the first stopped.
"""

import time
from copy import deepcopy
from pathlib import Path

import safetensors.torch
import torch

import selfhealing as sh
from benchmarks.measure import header, parser, row, wanted
from benchmarks.resnet_healing import cifar, resnet
from selfhealing._internal.registry.defences import defended
from selfhealing._internal.registry.lookup import build
from selfhealing.api.data import Samples
from selfhealing.harness.core.identity import digest
from selfhealing.harness.core.storage import Record, Store
from selfhealing.plugins.threats.common_corruptions import FAMILIES, CommonCorruptions

KINDS = [kind for kinds in FAMILIES.values() for kind in kinds]
METHODS = ("none", "batch-norm", "tent", "fine-tuning", "feedback")
USUAL, SINGLE, MIXED = "one kind at a time, batch 64", "one kind, batch 1", "mixed kinds, batch 64"
ADAPTING = {
    "batch-norm": {USUAL: {}, SINGLE: {}, MIXED: {"prior": 256}},
    "tent": {USUAL: {"learning_rate": 1e-2}, SINGLE: {"learning_rate": 2e-5}, MIXED: {"prior": 64}},
}


def corrupted(path, count):
    """The first test images, their labels, and a copy under each corruption."""
    if not path.exists():
        x, y = cifar().test.take(slice(count))
        sets = CommonCorruptions(severities=(5,)).sets(Samples.of(x, y), 0)
        copies = {each.corruption: each.samples.take()[0] for each in sets}
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"labels": y, "clean": x, **copies}, path)
    found = torch.load(path, weights_only=True)
    if len(found["labels"]) < count:
        raise SystemExit(f"{path} holds fewer than {count} images")
    return {name: each[:count] for name, each in found.items()}


def fitted(name, folder):
    model, start = resnet(), time.process_time()
    if name == "none":
        return model
    if not (path := folder / f"resnet20-{name}.safetensors").exists():
        if name == "feedback":
            sh.save(sh.heal(model, cifar().train.take()), path)
        else:
            Record(defended(build("defence", name), model, cifar(), 0).state_dict()).write(path)
        print(f"{name} was fitted in {time.process_time() - start:.0f} CPU s.", flush=True)
    if name == "feedback":
        return sh.load(path, model)
    model.load_state_dict(safetensors.torch.load_file(path))
    return model


@torch.no_grad()
def answers(model, images, size):
    model, images = deepcopy(model), images.contiguous(memory_format=torch.channels_last)
    return torch.cat([model(batch).argmax(1) for batch in images.split(size)])


def streamed(model, images, stream):
    """The answers on each set of images. The mixed stream has no clean ones."""
    if stream != MIXED:
        size = 1 if stream == SINGLE else 64
        return {kind: answers(model, images[kind], size) for kind in ("clean", *KINDS)}
    every = torch.cat([images[kind] for kind in KINDS])
    order = torch.randperm(len(every), generator=torch.Generator().manual_seed(0))
    found = answers(model, every[order], 64)[order.argsort()]
    return dict(zip(KINDS, found.chunk(len(KINDS)), strict=True))


def measured(name, stream, images, store):
    if name in ADAPTING:
        model = defended(
            build("defence", {"name": name, **ADAPTING[name][stream]}), resnet(), cifar(), 0
        )
        key = name, ADAPTING[name][stream], stream
    else:
        model = fitted(name, store.folder)
        key = name, model.state_dict()
    run = stream if name in ADAPTING else USUAL
    found = store.fetch(lambda: Record(streamed(model, images, run)), key).tensors
    if run != stream:  # its answers don't depend on the stream, which a part of it must confirm
        for kind, each in streamed(model, {k: v[:16] for k, v in images.items()}, stream).items():
            assert each.equal(found[kind][:16]), f"{name} answers differently on {kind}: {stream}"
    return {
        kind: 100 * float(each.eq(images["labels"]).double().mean()) for kind, each in found.items()
    }


def main():
    options = parser(__doc__)
    options.add_argument("--corrupted", type=Path, help="the file that keeps the corrupted images")
    given = options.parse_args()
    images = corrupted(
        given.corrupted or given.models / f"cifar10-c-{given.samples}.pt", given.samples
    )
    store = Store(given.models, digest(images))
    header("method", "clean", *FAMILIES, "mean", "mixed stream", "batch 1")
    for name in (each for each in METHODS if wanted(each, given.names)):
        usual, *others = (measured(name, each, images, store) for each in (USUAL, MIXED, SINGLE))
        cells = [(usual, kinds) for kinds in (["clean"], *FAMILIES.values(), KINDS)]
        cells += [(each, KINDS) for each in others]
        row(name, *(f"{sum(map(found.get, kinds)) / len(kinds):.1f}" for found, kinds in cells))


if __name__ == "__main__":
    main()
