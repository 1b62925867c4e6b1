"""The robustly trained models that the attack benchmarks run on.

The cascade's constants were chosen on `TUNING`. The documented figures come from `REPORTED`.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from selfhealing.harness.registry import build
from selfhealing.harness.storage import Record
from selfhealing.harness.training import cache_folder, prepared_model

MODELS = cache_folder() / "benchmark-models"
CNN = {"name": "cnn"}
SMALL_CNN = {"name": "cnn", "width": 8, "hidden": 64}


def resnet(width):
    return {"name": "preact-resnet", "width": width}


@dataclass(frozen=True)
class Subject:
    data: str
    model: dict
    trainer: str
    norm: str
    eps: float
    epochs: int
    seed: int = 0

    @property
    def name(self):
        width = self.model.get("width", "")
        return f"{self.data}-{self.model['name']}{width}-{self.trainer}-{self.norm}"

    def load(self, folder: Path, cifar: Path | None):
        """The trained model, which is kept in `folder`, and the data."""
        data = _data(self.data, cifar)
        budget = {"norm": self.norm, "eps": self.eps, "steps": 3}
        trainer = {"name": self.trainer, "epochs": self.epochs}
        trainer |= {} if self.trainer == "erm" else budget
        path, options = folder / f"{self.name}.safetensors", dict(self.model)
        if path.exists():
            options, trainer = {**options, "weights": path}, None
        trainer = trainer and build("trainer", trainer)
        model = prepared_model(
            build("model", options), trainer, data, self.seed, torch.device("cpu")
        )
        if not path.exists():
            Record(model.state_dict()).write(path)
        return model, data


@cache
def _data(name, cifar):
    """`cifar` is a folder of CIFAR-10 pictures, to use instead of the binary version."""
    return build(
        "dataset", {"name": "images", "path": cifar} if cifar and name == "cifar10" else name
    ).load()


REPORTED = [
    Subject("fashion-mnist", CNN, "pgd-at", "linf", 0.1, epochs=2),
    Subject("fashion-mnist", resnet(4), "trades", "l2", 1.0, epochs=1),
    Subject("cifar10", resnet(8), "pgd-at", "linf", 8 / 255, epochs=1),
    Subject("cifar10", CNN, "trades", "l2", 0.5, epochs=2),
    Subject("fashion-mnist", CNN, "pgd-at", "l1", 10.0, epochs=1),
]
TUNING = [
    Subject("fashion-mnist", SMALL_CNN, "trades", "linf", 0.1, epochs=1, seed=1),
    Subject("cifar10", SMALL_CNN, "pgd-at", "l2", 0.5, epochs=1, seed=1),
    Subject("fashion-mnist", resnet(3), "pgd-at", "linf", 0.15, epochs=1, seed=1),
    Subject("fashion-mnist", SMALL_CNN, "pgd-at", "l2", 1.5, epochs=1, seed=1),
]
