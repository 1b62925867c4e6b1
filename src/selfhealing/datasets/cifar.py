"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), from the binary versions, which hold no pickles.

A record is its label bytes, then 1,024 red, green and blue values each, row by row. CIFAR-100 has
two label bytes: coarse, then fine.
"""

import tarfile
import zlib
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
import torch

from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError, brief
from selfhealing.api.options import Plugin
from selfhealing.datasets.download import data_folder, fetch

_HOME = "https://www.cs.toronto.edu/~kriz/"


class _CIFAR(Plugin):
    archive: ClassVar[str]
    md5: ClassVar[str]
    inner: ClassVar[str]
    training: ClassVar[Sequence[str]]
    testing: ClassVar[str]
    names: ClassVar[str]
    label_bytes: ClassVar[int]

    def load(self) -> Splits:
        """Read the unpacked folder if there is one, else the archive, which stays packed."""
        path = data_folder() / self.inner
        if not path.is_dir():
            path = fetch(self.archive, _HOME + self.archive, f"md5:{self.md5}")
        try:
            if path.is_dir():
                return self._splits(lambda name: (path / name).read_bytes())
            with tarfile.open(path) as packed:
                files = {
                    m.name: f.read() for m in packed if m.isfile() and (f := packed.extractfile(m))
                }
            return self._splits(lambda name: files[f"{self.inner}/{name}"])
        except (OSError, EOFError, KeyError, ValueError, tarfile.TarError, zlib.error) as error:
            raise InputError(f"{path} is damaged or incomplete: {brief(error)}") from None

    def _splits(self, read: Callable[[str], bytes]) -> Splits:
        def samples(names: Sequence[str]) -> Samples:
            raw = np.concatenate([np.frombuffer(read(name), np.uint8) for name in names])
            records = torch.from_numpy(raw.reshape(-1, self.label_bytes + 3072))
            images = records[:, self.label_bytes :].reshape(-1, 3, 32, 32)
            return Samples.of(images, records[:, self.label_bytes - 1])

        classes = tuple(read(self.names).decode().split())
        return Splits(samples(self.training), samples([self.testing]), classes)


class CIFAR10(_CIFAR):
    """50,000 training and 10,000 test images in 10 classes."""

    archive = "cifar-10-binary.tar.gz"
    md5 = "c32a1d4ab5d03f1284b67883e8d87530"
    inner = "cifar-10-batches-bin"
    training = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
    testing = "test_batch.bin"
    names = "batches.meta.txt"
    label_bytes = 1


class CIFAR100(_CIFAR):
    """50,000 training and 10,000 test images with their 100 fine labels."""

    archive = "cifar-100-binary.tar.gz"
    md5 = "03b5dce01913d631647c71ecec9e9cb8"
    inner = "cifar-100-binary"
    training = ("train.bin",)
    testing = "test.bin"
    names = "fine_label_names.txt"
    label_bytes = 2
