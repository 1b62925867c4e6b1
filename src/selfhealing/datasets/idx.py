"""Pictures and labels in IDX files, the format of MNIST and its relatives."""

import gzip
import re
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.datasets.own import OwnData


class IDX(OwnData):
    """A folder with `t10k-images-idx3-ubyte`, `train-…` or both, and their labels, or as `.gz`."""

    def load(self) -> Splits:
        parts: dict[bool, Samples] = {}
        for images in sorted(self.path.glob("[!.]*idx3-ubyte*")):
            if images.suffix == ".gz" and images.with_suffix("").is_file():
                continue  # the same file, unpacked
            name = re.sub(r"images(.)idx3", r"labels\1idx1", images.name).removesuffix(".gz")
            labels = [each for end in ("", ".gz") if (each := self.path / (name + end)).is_file()]
            if not labels or not name.count("idx1"):
                raise InputError(f"{images} has no file of labels beside it")
            if (held_out := "train" not in name) in parts:
                raise InputError(f"{self.path} holds several sets of IDX files: keep one in it")
            parts[held_out] = labelled_images(images, labels[0])
        if not parts:
            raise InputError(f"{self.path} is no folder of IDX files")
        count = 1 + max(int(each.labels.max()) for each in parts.values())
        return self.task([parts[key] for key in sorted(parts)], list(map(str, range(count))))


def labelled_images(images: Path, labels: Path) -> Samples:
    pixels, classes = _read(images, 3), _read(labels, 1)
    if len(pixels) != len(classes) or not len(pixels):
        raise InputError(f"{images} has {len(pixels)} images, for {len(classes)} labels")
    return Samples.of(pixels[:, None], classes)


def _read(path: Path, axes: int) -> Tensor:
    """Two zero bytes, 8 for unsigned bytes, the number of axes, then big-endian sizes."""
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
        if raw[:4] != bytes([0, 0, 8, axes]):
            raise ValueError("it has no IDX header")
        shape = np.frombuffer(raw, ">u4", axes, offset=4)
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=4 + 4 * axes).reshape(shape))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}): delete it to download it again") from None
