"""Peak memory of evaluating a folder of 224-pixel pictures, with the adversarial inputs saved.

python -m benchmarks.folder_memory 500 5000     # needs about 1.2 MB of disk for each picture
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from benchmarks.measure import in_own_process
from benchmarks.published_models import evaluated


def small_model():
    """A large model's own memory would hide any growth."""
    return nn.Sequential(nn.Conv2d(3, 2, 16, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def evaluate_copies(count):
    pixels = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    with tempfile.TemporaryDirectory() as place:
        for number in range(count):
            (folder := Path(place, "pictures", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{number}.bmp")
        model, data = f"{__file__}:small_model", f"{place}/pictures"
        row = evaluated(f"{place}/out", model=model, data=data, save_adversarial=True)
        return row["clean"]["n"], Path(place, "out", row["adversarial"]).stat().st_size


if __name__ == "__main__":
    for count in map(int, sys.argv[1:]):
        (samples, size), peak = in_own_process(evaluate_copies, count)
        print(f"{samples} pictures: {size / 2**20:.0f} MiB saved, peak memory {peak:.0f} MiB")
