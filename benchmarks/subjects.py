"""The models that the attack benchmarks run on: other people's, and ones that we train.

The suite's constants were chosen on `TUNING` alone. `SELFHEALING_MODELS` names the folder of the
published models, whose sources are in docs/results-evaluation.md.
"""

import gzip
import os
import sys
from collections import OrderedDict
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

from selfhealing._internal.registry.lookup import build
from selfhealing._internal.torch.state import seeded
from selfhealing.api.data import Samples, Splits
from selfhealing.harness.core.identity import package_digest
from selfhealing.harness.core.storage import Record
from selfhealing.harness.training.cache import cache_folder

MODELS = cache_folder() / "benchmark-models" / package_digest()[:12]
"""Each version of the source has its own, so that no figure rests on an older version's fit.
`--models` names a folder that outlasts changes."""
CNN = {"name": "cnn"}
SMALL_CNN = {"name": "cnn", "width": 8, "hidden": 64}


def resnet(width):
    return {"name": "preact-resnet", "width": width}


class WinnersTakeAll(nn.Module):
    """Keeps the largest fifth of each position's channels (after Xiao et al., 2020)."""

    def forward(self, x):
        return x * (x >= x.topk(x.shape[1] // 5, dim=1).values[:, -1:])


class SteepTanh(nn.Module):
    def forward(self, x):
        return torch.tanh(8 * x)


ACTIVATIONS = {"relu": nn.ReLU, "sparse": WinnersTakeAll, "saturating": SteepTanh}


def wong_cnn(channels=1, side=28, activation=nn.ReLU):
    """The small CNN of Wong and Kolter (2018)."""
    return nn.Sequential(
        nn.Conv2d(channels, 16, 4, 2, 1),
        activation(),
        nn.Conv2d(16, 32, 4, 2, 1),
        activation(),
        nn.Flatten(),
        nn.Linear(2 * side * side, 100),
        activation(),
        nn.Linear(100, 10),
    )


def lenet5():
    """The network of AdverTorch's examples (Ding et al., 2019), under its names."""
    layers = OrderedDict()
    for number, channels in enumerate([(1, 32), (32, 64)], 1):
        layers[f"conv{number}"] = nn.Conv2d(*channels, 3, padding=1)
        layers[f"pool{number}"] = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2))
    layers.update(flatten=nn.Flatten(), linear1=nn.Linear(3136, 200), relu=nn.ReLU())
    return nn.Sequential(OrderedDict(**layers, linear2=nn.Linear(200, 10)))


@cache
def imported(file):
    """Import someone's network file under its own name, by which `torch.compile` looks for it."""
    spec = spec_from_file_location(file.stem, file)
    module = sys.modules[file.stem] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Normalised(nn.Module):
    def __init__(self, network, mean, std):
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x):
        return self.network((x - self.mean) / self.std)


@dataclass(frozen=True)
class Subject:
    """A model that we train against the threat that it is then attacked under."""

    data: str
    model: dict
    trainer: str
    norm: str
    eps: float
    epochs: int
    seed: int = 0
    steps: int = 3
    samples: int = 150

    @property
    def name(self):
        shape = self.model.get("width", self.model.get("activation", ""))
        trainer = "fgsm" if self.steps == 1 else self.trainer
        return f"{self.data}-{self.model['name']}{shape}-{trainer}-{self.norm}"

    def load(self, folder: Path):
        """The trained model, which is kept in `folder`, and the data."""
        data, path = _data(self.data), folder / f"{self.name}.safetensors"
        budget = {"norm": self.norm, "eps": self.eps, "steps": self.steps}
        trainer = {"name": self.trainer, "epochs": self.epochs}
        with seeded(self.seed):
            if activation := self.model.get("activation"):
                model = wong_cnn(activation=ACTIVATIONS[activation])
            else:
                model = build("model", self.model).build(data)
            if not path.exists():
                options = trainer if self.trainer == "erm" else trainer | budget
                build("trainer", options).train(model, data)
                Record(model.state_dict()).write(path)
        model.load_state_dict(safetensors.torch.load_file(path))
        return model.eval(), data

    def test(self, data, samples=None):
        return data.test.split(samples or self.samples, 0)[0].take()


@dataclass(frozen=True)
class Published:
    """Someone else's model, attacked on the first of its test images."""

    file: str
    norm: str
    eps: float
    samples: int

    @property
    def name(self):
        return f"{Path(self.file).stem}-{self.norm}"

    def load(self, folder=None):
        path = Path(os.environ["SELFHEALING_MODELS"]) / self.file
        state = torch.load(path, map_location="cpu", weights_only=True)
        if self.file.startswith("mnist"):
            network = model = lenet5() if "lenet5" in self.file else wong_cnn()
        elif self.file.startswith("cifar"):
            network = wong_cnn(3, 32)
            mean, std = np.array([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]]) / 255
            model = Normalised(network, mean.tolist(), std.tolist())
        else:
            network = imported(path.with_name("resnet.py")).resnet20()
            state = {k.removeprefix("module."): v for k, v in state["state_dict"].items()}
            model = Normalised(network, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        network.load_state_dict(state)
        return model.eval(), _mnist() if self.file.startswith("mnist") else _cifar_200()

    def test(self, data, samples=None):
        return data.take(slice(samples or self.samples))


def _mnist():
    folder = Path(os.environ["SELFHEALING_DATA"]) / "mnist"
    images, labels = (
        torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8)[start:])
        for name, start in (("t10k-images-idx3-ubyte.gz", 16), ("t10k-labels-idx1-ubyte.gz", 8))
    )
    return Samples.of(images.view(-1, 1, 28, 28), labels)


def _cifar_200():
    arrays = np.load(Path(os.environ["SELFHEALING_DATA"]) / "cifar10-200.npz")
    return Samples.of(torch.tensor(arrays["x"]), torch.tensor(arrays["y"]))


@cache
def _data(name):
    if name == "mnist":  # of which only the test images are at hand
        test, train = _mnist().split(1000, seed=0)
        return Splits(train, test, tuple("0123456789"))
    return build("dataset", name).load()


def _hard(data, activation, eps, epochs, steps=1, norm="linf"):
    model = {"name": "wong", "activation": activation}
    return Subject(data, model, "pgd-at", norm, eps, epochs, 1, steps, samples=300)


SMALL = Subject("fashion-mnist", SMALL_CNN, "trades", "linf", 0.1, epochs=1, seed=1)
"""For measuring how time and memory grow."""
FAST_FGSM = Published("mnist-fast-fgsm.pth", "linf", 0.3, 1000)
FAST_PGD = Published("mnist-fast-pgd.pth", "linf", 0.3, 1000)
TUNING = [
    FAST_FGSM,
    FAST_PGD,
    replace(FAST_FGSM, norm="l2", eps=1.5, samples=200),
    replace(FAST_FGSM, norm="l1", eps=6.0, samples=150),
    _hard("mnist", "relu", 0.3, epochs=20),
    _hard("mnist", "saturating", 0.25, epochs=15, steps=3),
    _hard("fashion-mnist", "sparse", 0.1, epochs=1),
    _hard("fashion-mnist", "relu", 0.2, epochs=3),
    _hard("fashion-mnist", "relu", 8.0, epochs=1, steps=3, norm="l1"),
    _hard("fashion-mnist", "relu", 1.5, epochs=1, steps=3, norm="l2"),
]
REPORTED = [
    Subject("fashion-mnist", CNN, "pgd-at", "linf", 0.1, epochs=2),
    Subject("fashion-mnist", resnet(4), "trades", "l2", 1.0, epochs=1, samples=100),
    Subject("cifar10", resnet(8), "pgd-at", "linf", 8 / 255, epochs=1, samples=100),
    Subject("cifar10", CNN, "trades", "l2", 0.5, epochs=2),
    Subject("fashion-mnist", CNN, "pgd-at", "l1", 10.0, epochs=1),
    Published("mnist_lenet5_advtrained.pt", "linf", 0.3, 300),
    Published("mnist-convex.pth", "linf", 0.1, 500),
    Published("cifar-cnn-a-adv.pth", "linf", 2 / 255, 200),
    Published("resnet20/resnet20-12fca82f.th", "linf", 1 / 255, 100),
]
