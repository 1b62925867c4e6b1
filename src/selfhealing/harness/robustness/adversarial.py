"""Saving a row's adversarial inputs, a few at a time, so that memory doesn't grow with them."""

import json
import shutil
import zipfile
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from torch import Tensor

from selfhealing.api.data import Samples
from selfhealing.harness.core.storage import replacing
from selfhealing.harness.evaluation.worst import stored_places


def save_adversarial(stem: Path, worst: Samples, ids: Tensor, size: int) -> Path:
    """Write tensors as `x`, `y` and `id` of an .npz file, and other inputs as JSON Lines."""
    first, labels = worst.take(slice(1))[0], worst.labels[worst.ids]
    path = stem.with_suffix(".npz" if isinstance(first, Tensor) else ".jsonl")
    with replacing(path) as file:
        if not isinstance(first, Tensor):
            inputs = (each for batch, _ in worst.batches(size) for each in batch)
            for x, y, place in zip(inputs, labels.tolist(), ids.tolist(), strict=True):
                file.write(json.dumps({"id": place, "x": x, "y": y}).encode() + b"\n")
            return path
        header: dict[str, Any] = np.lib.format.header_data_from_array_1_0(first.numpy().copy())
        header["shape"] = (len(worst), *first.shape[1:])
        with zipfile.ZipFile(file, "w") as archive, TemporaryFile(dir=path.parent) as gathered:
            # Shards are shuffled, so they are read in their order, not the data's.
            for rows in stored_places(worst).argsort().split(size):
                for row, values in zip(rows.tolist(), worst.take(rows)[0].numpy(), strict=True):
                    gathered.seek(row * values.nbytes)
                    gathered.write(values.tobytes())
            gathered.seek(0)
            with archive.open("x.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                shutil.copyfileobj(gathered, member)
            for name, values in (("y", labels), ("id", ids)):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, values.numpy())
    return path
