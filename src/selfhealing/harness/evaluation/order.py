"""Which samples share a shard. That follows from their content, and not from their order."""

import json
from hashlib import blake2b
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfhealing.api.data import Samples
from selfhealing.api.layout import apparent_channels


def shuffled_by_content(samples: Samples, size: int, seed: int) -> list[Tensor]:
    """Return the rows of each shard, in a random order that the rows' own order has no part in.

    A corruption is applied to a whole shard, and may take a spread, a range or another row's cell
    from it. An attack goes by what a trial on some of a shard brought. So each shard must be a
    fair sample of the data, and none may be a small remainder.
    """
    keys = [
        blake2b(content + label.tobytes(), digest_size=8).digest()
        for inputs, labels in samples.batches(size)
        for content, label in zip(_contents(inputs), labels.numpy(), strict=True)
    ]
    ranked = torch.from_numpy(np.frombuffer(b"".join(keys), "<u8").argsort(kind="stable"))
    shuffle = torch.randperm(len(ranked), generator=torch.Generator().manual_seed(seed))
    return list(ranked[shuffle].tensor_split(ceil(len(ranked) / size)))


def _contents(inputs: Any) -> list[bytes]:
    """Return each input's bytes, which are the same for either layout of a picture."""
    if not isinstance(inputs, Tensor):
        return [json.dumps(each).encode() for each in inputs]
    inputs = inputs.movedim(-1, 1) if apparent_channels(inputs) == "last" else inputs
    return [each.tobytes() for each in inputs.float().cpu().numpy()]
