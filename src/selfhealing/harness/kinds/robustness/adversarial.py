"""Saving a row's adversarial inputs, a few at a time, so that memory doesn't grow with them."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from selfhealing.api.data import Samples
from selfhealing.harness.core.storage import replacing


def save_adversarial(stem: Path, worst: Samples, ids: Tensor, size: int) -> Path:
    """Write tensors as `x`, `y` and `id` of an .npz file, and other inputs as JSON Lines."""
    batches = (inputs for inputs, _ in worst.batches(size))
    first, labels = worst.take(slice(1))[0], worst.labels[worst.ids]
    path = stem.with_suffix(".npz" if isinstance(first, Tensor) else ".jsonl")
    with replacing(path) as file:
        if not isinstance(first, Tensor):
            inputs = (each for batch in batches for each in batch)
            for x, y, place in zip(inputs, labels.tolist(), ids.tolist(), strict=True):
                file.write(json.dumps({"id": place, "x": x, "y": y}).encode() + b"\n")
            return path
        header: dict[str, Any] = np.lib.format.header_data_from_array_1_0(first.numpy().copy())
        header["shape"] = (len(worst), *first.shape[1:])
        with zipfile.ZipFile(file, "w") as archive:
            with archive.open("x.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for batch in batches:
                    member.write(batch.numpy().tobytes())
            for name, values in (("y", labels), ("id", ids)):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, values.numpy())
    return path
