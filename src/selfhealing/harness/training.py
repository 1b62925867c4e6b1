"""Building a model and training it once: trained weights are cached by content."""

import os
from pathlib import Path

import torch
from platformdirs import user_cache_path
from torch import nn

from selfhealing.api.data import Model, Splits, Trainer
from selfhealing.harness.digest import package_digest
from selfhealing.harness.guard import seeded
from selfhealing.harness.storage import Record, Store


def cache_folder() -> Path:
    """The folder that `SELFHEALING_CACHE` names, or else the platform's cache."""
    named = os.environ.get("SELFHEALING_CACHE")
    return Path(named).expanduser() if named else user_cache_path("selfhealing")


def prepared_model(
    architecture: Model, trainer: Trainer | None, data: Splits, seed: int, device: torch.device
) -> nn.Module:
    """The model in eval mode on `device`, trained if there is a trainer."""
    with seeded(seed):
        model = architecture.build(data).to(device)

    def train() -> Record:
        with seeded(seed), torch.enable_grad():
            if trainer is not None:
                trainer.train(model, data)
        return Record(model.state_dict())

    if trainer is not None:
        inputs = (package_digest(), model, trainer, data.train, data.bounds, seed, device.type)
        model.load_state_dict(Store(cache_folder() / "weights").fetch(train, *inputs).tensors)
    return model.eval()
