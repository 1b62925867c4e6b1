"""Users' arrays in one .npz or .safetensors file."""

import re
import zipfile
import zlib
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor

from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError, brief
from selfhealing.api.labels import class_labels
from selfhealing.datasets.left_out import left_out
from selfhealing.datasets.own import TEST_NAMES, TRAIN_NAMES, OwnData

MOST_BYTES = 32 * 2**30
MOST_CLASSES = 100_000
_ROLES = {
    "inputs": ("x", "input", "inputs", "image", "images", "data", "features"),
    "labels": ("y", "label", "labels", "target", "targets"),
}
_Array = NDArray[Any]


class Arrays(OwnData):
    """Arrays named `x_train`, `y_train`, `x_test` and `y_test`, or just `x` and `y`.

    Names may differ in case and order (`Train_Images`). Unsigned bytes are pixels, and are
    divided by 255. Images may be channels-last. Labels may be numbers, names or one-hot rows.

    A file may hold 32 GiB unpacked, and 100,000 classes.
    """

    def load(self) -> Splits:
        arrays = self._read()
        pairs = {
            part: pair
            for part in (*TRAIN_NAMES, *TEST_NAMES, "")
            if (pair := self._pair(arrays, part))
        }
        if not pairs:
            raise InputError(
                f"{self.path} must hold x and y, or x_train, y_train, x_test and y_test, "
                f"but it has: {', '.join(list(arrays)[:20]) or 'nothing'}"
            )
        chosen = [
            next(pairs[name] for name in names if name in pairs)
            for names in ((*TRAIN_NAMES, ""), TEST_NAMES)
            if any(name in pairs for name in names)
        ]
        used = [each for pair in chosen for each in pair]
        unused = [k for k, v in arrays.items() if not any(v is each for each in used)]
        # A file of adversarial inputs that we wrote has their ids.
        left_out(f"as arrays of {self.path} that aren't used", [k for k in unused if k != "id"])
        labels, classes = self._labels([labels for _, labels in chosen])
        parts = [Samples.of(self._inputs(x), y) for (x, _), y in zip(chosen, labels, strict=True)]
        shapes = {tuple(part.take(slice(1))[0].shape[1:]) for part in parts}
        if len(shapes) > 1:
            raise InputError(f"{self.path}: training and test inputs differ in shape: {shapes}")
        return self.task(parts, classes)

    def _read(self) -> dict[str, _Array]:
        try:
            if self.path.suffix.lower() == ".safetensors":
                self._check_size(self.path.stat().st_size)
                tensors = safetensors.torch.load_file(self.path).items()
                return {
                    k: (v.float() if v.dtype == torch.bfloat16 else v).numpy() for k, v in tensors
                }
            with zipfile.ZipFile(self.path) as packed:
                self._check_size(sum(member.file_size for member in packed.infolist()))
            with np.load(self.path, allow_pickle=False) as file:
                return dict(file)
        except InputError:
            raise
        except (
            OSError,
            EOFError,
            ValueError,
            zipfile.BadZipFile,
            zlib.error,
            SafetensorError,
        ) as error:
            raise InputError(f"cannot read arrays from {self.path}: {brief(error)}") from None

    def _check_size(self, size: int) -> None:
        if size > MOST_BYTES:
            raise InputError(f"{self.path} unpacks to {size / 2**30:.0f} GiB; the limit is 32 GiB")

    def _pair(self, arrays: dict[str, _Array], part: str) -> tuple[_Array, _Array] | None:
        found = []
        for role, words in _ROLES.items():
            names = [name for name in arrays if any(_spelt(name, word, part) for word in words)]
            if len(names) > 1:
                raise InputError(f"{self.path}: both {names[0]} and {names[1]} could be the {role}")
            found += names
        if len(found) == 1:
            raise InputError(f"{self.path} has {found[0]}, but no inputs or labels to go with it")
        if not found:
            return None
        inputs, labels = (np.atleast_1d(arrays[name]) for name in found)
        if len(inputs) != len(labels) or not len(inputs):
            raise InputError(
                f"{self.path}: {found[0]} has {len(inputs)} rows, and {found[1]} has {len(labels)}"
            )
        return inputs, labels

    def _inputs(self, array: _Array) -> Tensor:
        if array.dtype.kind not in "buif":
            raise InputError(f"{self.path}: inputs must be numbers, not {array.dtype}")
        inputs = torch.from_numpy(array if array.dtype == np.uint8 else array.astype(np.float32))
        if not inputs.isfinite().all():
            row = int(inputs.isfinite().reshape(len(inputs), -1).all(1).int().argmin())
            raise InputError(f"{self.path}: input {row} holds NaN or infinity")
        if inputs.ndim == 4 and inputs.shape[3] in (1, 3) and inputs.shape[1] not in (1, 3):
            return inputs.permute(0, 3, 1, 2).contiguous()
        return inputs[:, None] if inputs.ndim == 1 else inputs

    def _labels(self, parts: list[_Array]) -> tuple[list[Tensor], tuple[str, ...]]:
        if any(part.dtype.kind in "US" for part in parts):
            names = np.unique(np.concatenate([part.astype(str).ravel() for part in parts]))
            labels = [class_labels(torch.tensor(names.searchsorted(p.astype(str)))) for p in parts]
            return labels, tuple(names.tolist())
        labels = [class_labels(torch.from_numpy(part.astype(np.float64))) for part in parts]
        if any(part.ndim == 2 for part in labels):  # multi-label, even if one part is one-hot
            return [torch.from_numpy(p).long() for p in parts], tuple(
                map(str, range(parts[0].shape[1]))
            )
        low, high = map(int, torch.cat(labels).aminmax())
        if low < 0 or high >= MOST_CLASSES:
            raise InputError(f"{self.path}: labels must count classes from 0, not {low} to {high}")
        return labels, tuple(map(str, range(max(high, 1) + 1)))


def _spelt(name: str, word: str, part: str) -> bool:
    """Whether `name` is `word` and `part` in either order, whatever the case and separator."""
    return re.sub(r"[\W_]", "", name.lower()) in (word + part, part + word)
