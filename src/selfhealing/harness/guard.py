"""Borrowing the caller's model and random state, and giving both back as they were."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from selfhealing.api.errors import InputError
from selfhealing.api.state import in_eval_mode, seeded

__all__ = ["frozen", "in_eval_mode", "seeded", "shard_seed"]


def shard_seed(seed: int, start: int) -> int:
    """The seed of the shard that starts at the sample `start`, wherever and whenever it runs."""
    return int(np.random.SeedSequence([seed % 2**64, start]).generate_state(1)[0])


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
