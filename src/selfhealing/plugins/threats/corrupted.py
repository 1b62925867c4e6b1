"""Corrupted copies of a test set, as Hendrycks and Dietterich (2019) published them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError, brief, unknown
from selfhealing.api.labels import class_labels
from selfhealing.api.options import Plugin, UserPath
from selfhealing.api.threat import CorruptedSet
from selfhealing.plugins.threats.corrupted_folders import CopiedFolders, corruption_folders

_LEVELS = 5
_HELD_OUT = {"speckle_noise", "gaussian_blur", "spatter", "saturate"}
"""The benchmark's four extra corruptions are for validation, and stay out of its mean."""


class CorruptedSets(Plugin):
    """A folder in the layout of CIFAR-10-C or of ImageNet-C.

    The first has `labels.npy`, and a `NAME.npy` for each corruption that holds the test images as
    bytes, (images, height, width, channels), once at each of five severities. Its labels must be
    the model's class numbers.

    The second has `NAME/SEVERITY/CLASS/*.JPEG`, perhaps inside folders such as `noise` and `blur`.
    Its classes are matched to the model's as those of any folder are. Pictures that already have
    the test data's size are taken as they are, since ImageNet-C's were cropped beforehand.

    The four extra corruptions (speckle noise, Gaussian blur, spatter and saturate) are shown, but
    stay out of the mean unless `corruptions` names them. If the test data has fewer images than the
    folder, a seeded subset of that size is scored. These sets are for testing only, so `heal` and
    unions don't take them.
    """

    path: UserPath
    """The folder, such as an unpacked CIFAR-10-C, Tiny ImageNet-C or ImageNet-C."""
    corruptions: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The default is all that are there. The mean leaves out the four extra ones unless named."""
    severities: tuple[Annotated[int, Field(ge=1, le=_LEVELS)], ...] = Field(
        default=(1, 2, 3, 4, 5), min_length=1
    )
    """From 1, the mildest, to 5."""

    @property
    def settings(self) -> dict[str, Any]:
        return {"label": self.path.name, "name": "corrupted-sets", **self.model_dump(mode="json")}

    def sets(self, test: Samples, seed: int) -> list[CorruptedSet]:
        first = test.take(slice(1))[0]
        if not isinstance(first, Tensor):
            raise InputError("corrupted sets are for pictures")
        places, grey = self._places, first.shape[1] == 1
        names = list(dict.fromkeys(map(corruption_key, self.corruptions or places)))
        levels, sets = list(dict.fromkeys(self.severities)), []
        for name in names:
            if name not in places:
                raise unknown("corruption", name, places)
            counted = bool(self.corruptions) or name not in _HELD_OUT or set(names) <= _HELD_OUT
            for level in levels:
                if places[name].is_dir():
                    samples, classes = self._folders.read(places[name] / str(level), grey)
                else:
                    samples, classes = self._from_array(places[name], level), ()
                sets.append(CorruptedSet(name, level, samples, counted, classes))
        if len({len(corrupted_set.samples) for corrupted_set in sets}) > 1:
            raise InputError(f"the corruptions in {self.path} have different numbers of images")
        return sets

    @cached_property
    def _folders(self) -> CopiedFolders:
        return CopiedFolders()

    @property
    def _arrays(self) -> dict[str, Path]:
        files = (file for file in sorted(self.path.glob("*")) if file.suffix.lower() == ".npy")
        return {corruption_key(file.stem): file for file in files}

    @property
    def _places(self) -> dict[str, Path]:
        """The file or the folder of each corruption."""
        arrays = self._arrays
        if arrays.pop("labels", None) and arrays:
            return arrays
        folders = corruption_folders(self.path, _LEVELS)
        places = {corruption_key(folder.name): folder for folder in folders}
        if not places:
            raise InputError(
                f"{self.path} must hold labels.npy and NAME.npy for each corruption, or pictures "
                "as NAME/SEVERITY/CLASS/*.JPEG"
            )
        if len(places) < len(folders):
            raise InputError(f"{self.path} has two folders for the same corruption: remove one")
        return places

    def _from_array(self, file: Path, level: int) -> Samples:
        """Return the pictures of one severity, from a file in the layout of CIFAR-10-C."""
        labels = class_labels(torch.tensor(np.array(_opened(self._arrays["labels"]), np.float64)))
        images = _opened(file)
        count = len(images) // _LEVELS if images.ndim in (3, 4) else 0
        if not count or len(images) % _LEVELS or len(labels) not in (count, len(images)):
            raise InputError(
                f"{file} has shape {images.shape}, which isn't five severities of images for the "
                f"{len(labels)} labels"
            )
        if images.dtype != np.uint8:
            raise InputError(f"{file} holds {images.dtype}, and pictures must be bytes")
        whole = Samples.of(_Images(file), labels.repeat(len(images) // len(labels)))
        return whole.part(slice((level - 1) * count, level * count))


@dataclass(frozen=True)
class _Images:
    path: Path

    def __getitem__(self, rows: Tensor) -> Tensor:
        images = torch.from_numpy(_opened(self.path)[rows.numpy()])
        return images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2).contiguous()


def corruption_key(name: str) -> str:
    """Return one spelling for names that differ in case, hyphens or spaces."""
    return name.strip().lower().replace("-", "_").replace(" ", "_")


def _opened(path: Path) -> Any:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as a NumPy array: {brief(error)}") from None
