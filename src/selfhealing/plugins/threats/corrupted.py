"""Corrupted copies of a test set, in the layout of CIFAR-10-C (Hendrycks and Dietterich, 2019)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from selfhealing.api.data import Samples, class_labels
from selfhealing.api.errors import InputError, brief, unknown
from selfhealing.api.options import Plugin, UserPath
from selfhealing.api.threat import CorruptedSet

_LEVELS = 5
_HELD_OUT = {"speckle_noise", "gaussian_blur", "spatter", "saturate"}
"""The benchmark's four extra corruptions are for validation, and stay out of its mean."""


class CorruptedSets(Plugin):
    """A folder with `labels.npy`, and a `NAME.npy` for each corruption that holds the test images
    as bytes, (images, height, width, channels), once at each of five severities.

    The four extra corruptions (speckle noise, Gaussian blur, spatter and saturate) are shown, but
    stay out of the mean unless `corruptions` names them. If the test data has fewer images than the
    folder, a seeded subset of that size is scored. The folder's labels must be the model's class
    numbers. These sets are for testing only, so `heal` and unions don't take them.
    """

    path: UserPath
    """The folder, such as an unpacked CIFAR-10-C or CIFAR-100-C."""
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
        files = {
            corruption_key(f.stem): f
            for f in sorted(self.path.glob("*"))
            if f.suffix.lower() == ".npy"
        }
        if "labels" not in files or len(files) < 2:
            raise InputError(f"{self.path} must hold labels.npy, and NAME.npy for each corruption")
        labels = class_labels(torch.tensor(np.array(_opened(files.pop("labels")), np.float64)))
        names = list(dict.fromkeys(map(corruption_key, self.corruptions or files)))
        found = []
        for name in names:
            if name not in files:
                raise unknown("corruption", name, files)
            images = _opened(files[name])
            count = len(images) // _LEVELS if images.ndim in (3, 4) else 0
            if not count or len(images) % _LEVELS or len(labels) not in (count, len(images)):
                raise InputError(
                    f"{files[name]} has shape {images.shape}, which isn't five severities of "
                    f"images for the {len(labels)} labels"
                )
            if images.dtype != np.uint8:
                raise InputError(f"{files[name]} holds {images.dtype}, and pictures must be bytes")
            whole = Samples.of(_Images(files[name]), labels.repeat(len(images) // len(labels)))
            counted = bool(self.corruptions) or name not in _HELD_OUT or set(names) <= _HELD_OUT
            found += [
                CorruptedSet(
                    name, level, whole.part(slice((level - 1) * count, level * count)), counted
                )
                for level in dict.fromkeys(self.severities)
            ]
        if len({len(each.samples) for each in found}) > 1:
            raise InputError(f"the corruptions in {self.path} have different numbers of images")
        return found


@dataclass(frozen=True)
class _Images:
    path: Path

    def __getitem__(self, rows: Tensor) -> Tensor:
        images = torch.from_numpy(_opened(self.path)[rows.numpy()])
        return images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2).contiguous()


def corruption_key(name: str) -> str:
    return name.strip().lower().replace("-", "_").replace(" ", "_")


def _opened(path: Path) -> Any:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as a NumPy array: {brief(error)}") from None
