"""MNIST, from its four IDX files."""

from typing import ClassVar

from selfhealing.api.data import Splits
from selfhealing.api.options import Plugin
from selfhealing.datasets.download import fetch
from selfhealing.datasets.idx import labelled_images

_FILES = [
    f"{part}-{content}-ubyte.gz"
    for part in ("train", "t10k")
    for content in ("images-idx3", "labels-idx1")
]


class MNIST(Plugin):
    """60,000 training and 10,000 test digits (LeCun, Cortes and Burges, 1998)."""

    folder: ClassVar[str] = "mnist"
    home: ClassVar[str] = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    classes: ClassVar[str] = "0,1,2,3,4,5,6,7,8,9"
    checksums: ClassVar[tuple[str, ...]] = (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    )

    def load(self) -> Splits:
        paths = [
            fetch(f"{self.folder}/{name}", self.home + name, f"md5:{checksum}")
            for name, checksum in zip(_FILES, self.checksums, strict=True)
        ]
        train, test = labelled_images(*paths[:2]), labelled_images(*paths[2:])
        return Splits(train, test, tuple(self.classes.split(",")))
