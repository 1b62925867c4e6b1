"""The default `heal` of published CIFAR-10 networks, under damage that it can and can't repair.

The gain is over the 15 common corruptions at severity 5. The ten faults change where things are
or what colour they have, which no correction of statistics undoes, so they show whether healing
does harm.

`--outside` has a folder for each of these public repositories, under the repository's name:
akamaster/pytorch_resnet_cifar10, deeplearning-wisc/dice, and the branch `hub` of ThalesGroup/scio.
Fitted controllers are kept in `--models`.
"""

import runpy
import sys
from math import cos, radians, sin
from pathlib import Path
from unittest import mock

import torch
from torch.nn import functional

import selfhealing as sh
from benchmarks.common_corruptions import KINDS, corrupted
from benchmarks.feedback import accuracy, healed
from benchmarks.measure import header, parser, row, wanted
from benchmarks.resnet_healing import cifar, resnet


def with_weights(network, path):
    state = torch.load(path, map_location="cpu", weights_only=True)
    state = state.get("state_dict", state)
    network.load_state_dict({name.removeprefix("module."): value for name, value in state.items()})
    return network.eval()


def resnet32(outside):
    folder = outside / "pytorch_resnet_cifar10"
    network = runpy.run_path(str(folder / "resnet.py"))["resnet32"]()
    with_weights(network, folder / "pretrained_models/resnet32-d509ac18.th")
    return sh.pretrained(network, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def densenet(outside):
    with mock.patch.object(sys, "path", [str(outside / "dice"), *sys.path]):
        network = runpy.run_path(str(outside / "dice/models/densenet.py"))["DenseNet3"](100, 10)
    with_weights(network, outside / "dice/checkpoints/CIFAR-10/densenet/checkpoint_100.pth.tar")
    mean, std = torch.tensor([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]]).div(255).tolist()
    return sh.pretrained(network, mean=mean, std=std)


def layer_norm_network(outside):
    network = runpy.run_path(str(outside / "scio/tiniest.py"))["Tiniest"]()
    return with_weights(network, outside / "scio/tiniest.pt")


NETWORKS = {
    "ResNet-20": lambda _outside: resnet(),
    "ResNet-32": resnet32,
    "DenseNet-BC-100": densenet,
    "LayerNorm network": layer_norm_network,
}


def moved(x, degrees=0, zoom=1.0):
    c, s = cos(radians(degrees)) / zoom, sin(radians(degrees)) / zoom
    matrices = torch.tensor([[c, -s, 0], [s, c, 0]]).expand(len(x), 2, 3)
    grid = functional.affine_grid(matrices, x.shape, align_corners=False)
    return functional.grid_sample(x, grid, align_corners=False)


def occluded(x):
    x = x.clone()
    x[..., 8:24, 8:24] = 0
    return x


FAULTS = {
    "swapped channels": lambda x: x.flip(1),
    "a dead channel": lambda x: x * torch.tensor([1.0, 0, 1]).view(3, 1, 1),
    "inversion": lambda x: 1 - x,
    "solarisation": lambda x: x.where(x < 0.6, 1 - x),
    "a quarter turn": lambda x: x.rot90(1, (2, 3)),
    "upside down": lambda x: x.flip(2),
    "rotation by 30°": lambda x: moved(x, degrees=30),
    "shrinking by 40%": lambda x: moved(x, zoom=0.6),
    "wrapping around": lambda x: x.roll((12, 12), (2, 3)),
    "occlusion": occluded,
}


def main():
    options = parser(__doc__)
    options.add_argument("--outside", type=Path, required=True)
    options.add_argument("--corrupted", type=Path, help="the file that keeps the corrupted images")
    given = options.parse_args()
    kept = given.corrupted or given.models / f"cifar10-c-{given.samples}.pt"
    images = corrupted(kept, given.samples)
    damaged = torch.cat([images[kind] for kind in KINDS]), images["labels"].repeat(len(KINDS))
    x, y = cifar().test.take(slice(2 * given.samples))
    header("network", "clean", "corrupted", "mean change under the faults", "the worst of them")
    for name in (name for name in NETWORKS if wanted(name, given.names)):
        model = NETWORKS[name](given.outside)
        both = model, healed(given.models / f"{name}.safetensors", model, cifar().train.take())
        cells = [
            " to ".join(f"{accuracy(m, *data):.1f}" for m in both) for data in ((x, y), damaged)
        ]
        changes = {
            fault: accuracy(both[1], change(x), y) - accuracy(model, change(x), y)
            for fault, change in FAULTS.items()
        }
        print(name, {fault: round(change, 1) for fault, change in changes.items()})
        worst = min(changes, key=changes.get)
        mean = sum(changes.values()) / len(changes)
        row(name, *cells, f"{mean:+.1f}", f"{changes[worst]:+.1f}, {worst}")


if __name__ == "__main__":
    main()
