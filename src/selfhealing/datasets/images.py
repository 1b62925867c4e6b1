"""Users' pictures, in one folder per class. They are decoded on demand."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from pydantic import PositiveInt
from torch import Tensor

from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError, brief
from selfhealing.datasets.own import TEST_NAMES, TRAIN_NAMES, OwnData

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_MOST_KEPT_BYTES = 2**30
_Files = dict[str, list[Path]]


class Images(OwnData):
    """`CLASS/*.png`, or `train/CLASS/*.png` beside `test/CLASS/*.png`.

    Classes are numbered in the sorted order of their names, as torchvision's ImageFolder does.
    """

    size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """Scale and centre-crop to this side, or (height, width). Needed if sizes differ."""
    colour: Literal["auto", "rgb", "grey"] = "auto"
    """`auto` gives one channel if every picture is stored as grey, and else three."""

    def load(self) -> Splits:
        if not self.path.is_dir():
            raise InputError(f"there is no folder {self.path}")
        inner = {each.name.lower(): each for each in _visible(self.path) if each.is_dir()}
        roots = [
            next(inner[name] for name in names if name in inner)
            for names in (TRAIN_NAMES, TEST_NAMES)
            if any(name in inner for name in names)
        ]
        listed = [_by_class(root) for root in roots or [self.path]]
        classes = sorted(listed[0])
        if unseen := sorted(listed[-1].keys() - listed[0].keys()):
            raise InputError(f"{roots[1]} has the class {unseen[0]!r}, which {roots[0]} lacks")
        if len(classes) < 2:
            raise InputError(f"{self.path} must have a folder of pictures for each of 2+ classes")
        files = [path for part in listed for paths in part.values() for path in paths]
        mode = {"rgb": "RGB", "grey": "L"}.get(self.colour) or _mode(files)
        size = (self.size, self.size) if isinstance(self.size, int) else self.size
        shape = _decode(files[0], mode, size).shape

        def samples(part: _Files) -> Samples:
            labels = [classes.index(name) for name, paths in part.items() for _ in paths]
            paths = [path for paths in part.values() for path in paths]
            return Samples.of(_Pictures(paths, mode, size, shape), torch.tensor(labels))

        parts = [samples(part) for part in listed]
        train, test = parts if len(parts) == 2 else self.divided(parts[0])
        return Splits(train, test, tuple(classes))


class _Pictures:
    """Decodes files on demand, and keeps the first GiB of pixels for later passes."""

    def __init__(
        self, paths: Sequence[Path], mode: str, size: tuple[int, int] | None, shape: torch.Size
    ) -> None:
        self._paths, self._mode, self._size, self._shape = paths, mode, size, shape
        self._kept: dict[int, Tensor] = {}

    def __getitem__(self, rows: Tensor) -> Tensor:
        return torch.stack([self._one(row) for row in rows.tolist()])

    def _one(self, row: int) -> Tensor:
        if row in self._kept:
            return self._kept[row]
        pixels = _decode(self._paths[row], self._mode, self._size)
        if pixels.shape != self._shape:
            sizes = ["×".join(map(str, shape[1:])) for shape in (pixels.shape, self._shape)]
            raise InputError(
                f"{self._paths[row]} is {sizes[0]}, and other pictures are {sizes[1]}: set `size`"
            )
        if len(self._kept) * pixels.nbytes < _MOST_KEPT_BYTES:
            self._kept[row] = pixels
        return pixels


def _visible(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))


def _pictures(folder: Path) -> list[Path]:
    found = []
    for path in _visible(folder):
        if path.suffix.lower() in _SUFFIXES:
            found.append(path)
        elif path.is_dir():
            found += _pictures(path)
    return found


def _by_class(root: Path) -> _Files:
    listed = {folder.name: _pictures(folder) for folder in _visible(root) if folder.is_dir()}
    if not listed:
        raise InputError(f"{root} has no class folders: put pictures in {root / 'CLASS'}")
    # Skipping an empty class would renumber the later ones, unnoticed.
    if empty := [name for name, paths in listed.items() if not paths]:
        raise InputError(f"the class folder {root / empty[0]} holds no pictures")
    return listed


def _open(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the picture {path}: {brief(error)}") from None


def _mode(files: Sequence[Path]) -> str:
    return "L" if all(Image.getmodebase(_open(path).mode) == "L" for path in files) else "RGB"


def _decode(path: Path, mode: str, size: tuple[int, int] | None) -> Tensor:
    image = _open(path)
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255, not scale them
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    image = image.convert(mode)
    if size is not None:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
