"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from its four IDX files."""

import gzip
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin
from selfhealing.datasets.download import fetch

_HOME = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
_MD5 = {
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}
_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


class FashionMNIST(Plugin):
    """60,000 training and 10,000 test images."""

    def load(self) -> Splits:
        return Splits(_part("train"), _part("t10k"), tuple(_CLASSES.split(",")))


def _part(prefix: str) -> Samples:
    names = (f"{prefix}-images-idx3-ubyte.gz", f"{prefix}-labels-idx1-ubyte.gz")
    paths = [fetch(f"fashion-mnist/{name}", _HOME + name, f"md5:{_MD5[name]}") for name in names]
    images, labels = _read_idx(paths[0], 3), _read_idx(paths[1], 1)
    if len(images) != len(labels):
        raise InputError(f"{paths[0]} has {len(images)} images, for {len(labels)} labels")
    return Samples.of(images[:, None], labels)


def _read_idx(path: Path, axes: int) -> Tensor:
    """IDX: two zero bytes, 8 for unsigned bytes, the number of axes, then big-endian sizes."""
    try:
        raw = gzip.decompress(path.read_bytes())
        if raw[:4] != bytes([0, 0, 8, axes]):
            raise ValueError("it has no IDX header")
        shape = np.frombuffer(raw, ">u4", axes, offset=4)
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=4 + 4 * axes).reshape(shape))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}): delete it to download it again") from None
