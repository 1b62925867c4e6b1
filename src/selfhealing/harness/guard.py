"""Borrowing the caller's model and random state, and giving both back as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from selfhealing.api.errors import InputError


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's, NumPy's and Python's global generators for the length of the block."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)  # torch.manual_seed is slow without a GPU
            if torch.cuda.is_available():
                torch.cuda.manual_seed_all(seed)
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def shard_seed(seed: int, start: int) -> int:
    """The seed of the shard that starts at the sample `start`, wherever and whenever it runs."""
    return int(np.random.SeedSequence([seed % 2**64, start]).generate_state(1)[0])


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put every submodule in eval mode, then each back in its own mode."""
    training = [module for module in model.modules() if module.training]
    try:
        if training:
            model.eval()
        yield
    finally:
        # `train` rather than the flag alone: some modules merge or split weights in it.
        modes = [(module, module in training) for module in model.modules()] if training else []
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)


@contextmanager
def frozen(model: nn.Module, seed: int) -> Iterator[None]:
    """Work on `model` frozen, in eval mode and seeded, whatever the caller's grad mode."""
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    with torch.inference_mode(False), torch.no_grad(), seeded(seed), in_eval_mode(model):
        try:
            for weight in trainable:
                weight.requires_grad_(False)
            yield
        finally:
            for weight in trainable:
                weight.requires_grad_(True)
