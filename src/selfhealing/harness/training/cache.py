"""Building a model and training it once: trained weights are cached by content."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import nn

from selfhealing._internal.torch.state import seeded, set_mode
from selfhealing.api.data import Model, Splits, Trainer
from selfhealing.api.errors import InputError
from selfhealing.api.scores import placement
from selfhealing.harness.core.identity import digest, identified, package_digest
from selfhealing.harness.core.storage import Record
from selfhealing.harness.training.checkpoints import checkpointing


def cache_folder() -> Path:
    """Return the folder that `SELFHEALING_CACHE` names, or else the platform's cache."""
    named = os.environ.get("SELFHEALING_CACHE")
    return Path(named).expanduser() if named else user_cache_path("selfhealing")


def prepared_model(
    architecture: Model, trainer: Trainer | None, data: Splits, seed: int, device: torch.device
) -> nn.Module:
    """Build the model on `device`, train it if there is a trainer, and put it in eval mode."""
    with seeded(seed):
        model = architecture.build(data).to(device)
    if trainer is not None:
        trained_on(model, trainer, data, seed)
    set_mode(model, False)
    return model


def trained_on(model: nn.Module, trainer: Trainer, data: Splits, seed: int) -> None:
    """Train `model` in place, through the cache."""
    train_once(model, partial(trainer.train, model, data), seed, trainer, data.train, data.bounds)


def train_once(model: nn.Module, train: Callable[[], None], seed: int, *inputs: Any) -> None:
    """Run `train`, unless the weights that it gives from these `inputs` are in the cache.

    Training that was stopped resumes. A cache that can't be written is only read.
    """
    folder = cache_folder() / "weights"
    key = digest(package_digest(), model, seed, placement(model)[0].type, *inputs)
    if not identified(key):  # nothing could find these weights again
        with seeded(seed), torch.enable_grad():
            train()
        set_mode(model, False)
        return
    path = folder / f"{key[:40]}.safetensors"
    try:
        model.load_state_dict(Record.read(path).tensors)
    except InputError:
        with checkpointing(folder if _writable(folder) else None, key):
            with seeded(seed), torch.enable_grad():
                train()
            try:
                Record(model.state_dict()).write(path)
            except InputError as error:
                warnings.warn(f"{error}, so the trained weights aren't cached", stacklevel=2)
    set_mode(model, False)


def _writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
