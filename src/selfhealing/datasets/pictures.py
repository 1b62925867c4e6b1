"""Picture files as rows of pixels, decoded on demand."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps
from torch import Tensor

from selfhealing._internal.models.prepared import Geometry
from selfhealing.api.errors import InputError, brief

_LITTER = ("thumbs.db", "desktop.ini", "__macosx")
_SMALL_BYTES = 2**16
_MOST_KEPT_SMALL, _MOST_KEPT_LARGE = 2**30, 2**25
"""Small pictures are worth keeping, since decoding one takes longer than a model's pass on it."""


class Pictures:
    """Keeps the first pixels that it reads for later passes, up to a fixed number of bytes."""

    def __init__(
        self,
        paths: Sequence[Path],
        mode: str,
        size: tuple[int, int] | None,
        crop: bool = True,
        geometry: Geometry | None = None,
        keep: bool = True,
    ) -> None:
        """Without `keep`, nothing is kept, as suits one of many sets that are each read once."""
        self.paths, self._mode, self._size, self._crop = paths, mode, size, crop
        self._geometry, self._keep = geometry, keep
        self._kept = {0: self._decode(paths[0])}

    def with_geometry(self, geometry: Geometry) -> "Pictures":
        return Pictures(self.paths, self._mode, self._size, self._crop, geometry, self._keep)

    def __getitem__(self, rows: Tensor) -> Tensor:
        return torch.stack([self._one(row) for row in rows.tolist()])

    def _one(self, row: int) -> Tensor:
        if row in self._kept:
            return self._kept[row]
        pixels = self._decode(self.paths[row])
        if pixels.shape != self._kept[0].shape:
            sizes = ["×".join(map(str, each.shape[1:])) for each in (pixels, self._kept[0])]
            raise InputError(
                f"{self.paths[row]} is {sizes[0]}, and other pictures are {sizes[1]}: set `size`"
            )
        most = _MOST_KEPT_SMALL if pixels.nbytes <= _SMALL_BYTES else _MOST_KEPT_LARGE
        if self._keep and len(self._kept) * pixels.nbytes < most:
            self._kept[row] = pixels
        return pixels

    def _decode(self, path: Path) -> Tensor:
        image = _as_shown(path).convert(self._mode)
        if self._geometry is not None:
            pixels = self._geometry(image)
            if self._size in (None, pixels.shape[1:]):
                return pixels
            image = Image.fromarray(pixels.movedim(0, -1).squeeze(-1).numpy())
        if self._size is not None:
            scale = ImageOps.fit if self._crop else Image.Image.resize
            image = scale(image, self._size[::-1], Image.Resampling.BILINEAR)
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def _as_shown(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8 bits, and on white where it's transparent."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        sixteen_bits = stored.mode.startswith("I;16") or stored.format in ("PNG", "PPM")
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these, not scale them
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535 if sixteen_bits else 255
        if not (values.min() >= -1e-5 * white and values.max() <= white * (1 + 1e-5)):
            raise InputError(
                f"{path} has values from {values.min():g} to {values.max():g}, so its white is "
                "unknown: save it with 8 or 16 bits, or as floats from 0 to 1"
            )
        return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def visible(folder: Path) -> list[Path]:
    """A folder's entries, without what operating systems leave in it."""
    return sorted(each for each in folder.iterdir() if not is_litter(each.name))


def is_litter(name: str) -> bool:
    return name[0] == "." or name.lower() in _LITTER


def pictures_in(folder: Path, others: list[Path]) -> list[Path]:
    """The picture files in and below `folder`. Every other file is added to `others`."""
    found = []
    for path in visible(folder):
        if path.is_dir():
            found += pictures_in(path, others)
        else:
            (found if _is_picture(path) else others).append(path)
    return found


def _is_picture(path: Path) -> bool:
    """By its name, if that is usual, so that a damaged one is refused. Otherwise by its content."""
    if path.suffix.lower() in (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp"):
        return True
    with suppress(InputError), _opened(path) as image:
        return not isinstance(image, ImageFile.StubImageFile) and image.format != "MPEG"
    return False


def stored_mode(files: Sequence[Path]) -> str:
    """Grey if every file is, and else colour."""
    for path in files:
        with _opened(path) as image:
            if Image.getmodebase(image.mode) != "L":
                return "RGB"
    return "L"


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the picture {path}: {brief(error)}") from None
