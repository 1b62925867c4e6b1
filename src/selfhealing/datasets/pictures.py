"""Picture files as rows of pixels, decoded on demand."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from selfhealing.api.errors import InputError, brief

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_MOST_KEPT_BYTES = 2**30


class Pictures:
    """Keeps the first GiB of pixels for later passes."""

    def __init__(
        self, paths: Sequence[Path], mode: str, size: tuple[int, int] | None, crop: bool = True
    ) -> None:
        self._paths, self._mode, self._size, self._crop = paths, mode, size, crop
        self._kept = {0: self._decode(paths[0])}

    def __getitem__(self, rows: Tensor) -> Tensor:
        return torch.stack([self._one(row) for row in rows.tolist()])

    def _one(self, row: int) -> Tensor:
        if row in self._kept:
            return self._kept[row]
        pixels = self._decode(self._paths[row])
        if pixels.shape != self._kept[0].shape:
            sizes = ["×".join(map(str, each.shape[1:])) for each in (pixels, self._kept[0])]
            raise InputError(
                f"{self._paths[row]} is {sizes[0]}, and other pictures are {sizes[1]}: set `size`"
            )
        if len(self._kept) * pixels.nbytes < _MOST_KEPT_BYTES:
            self._kept[row] = pixels
        return pixels

    def _decode(self, path: Path) -> Tensor:
        image = _open(path)
        if image.mode.startswith("I;16"):  # Pillow would clip these at 255, not scale them
            image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
        image = image.convert(self._mode)
        if self._size is not None:
            scale = ImageOps.fit if self._crop else Image.Image.resize
            image = scale(image, self._size[::-1], Image.Resampling.BILINEAR)
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def visible(folder: Path) -> list[Path]:
    """A folder's entries, without what operating systems leave in it."""
    return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))


def pictures_in(folder: Path) -> list[Path]:
    """The picture files in and below `folder`."""
    found = []
    for path in visible(folder):
        if path.suffix.lower() in _SUFFIXES:
            found.append(path)
        elif path.is_dir():
            found += pictures_in(path)
    return found


def stored_mode(files: Sequence[Path]) -> str:
    """Grey if every file is, and else colour."""
    return "L" if all(Image.getmodebase(_open(path).mode) == "L" for path in files) else "RGB"


def _open(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the picture {path}: {brief(error)}") from None
