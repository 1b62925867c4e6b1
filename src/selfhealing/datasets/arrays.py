"""Users' arrays in one .npz, .npy or .safetensors file."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError, brief
from selfhealing.api.labels import IGNORED, class_labels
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

    Labels that are fractions, negative or maps are amounts or masks, for `heal` and
    `evaluate`. `heal` also takes inputs alone: `x` without `y`, or a .npy file.

    A file may hold 32 GiB unpacked, and 100,000 classes.
    """

    def load(self) -> Splits:
        chosen = self._parts(self._read())
        labels, classes = self._labels([labels for _, labels in chosen])
        return self._splits(chosen, [part.long() for part in labels], classes)

    def unlabelled(self) -> Samples | None:
        names = self._names()
        roles = ((word, part) for word in _ROLES["inputs"] for part in ("", *TRAIN_NAMES))
        if len(names) != 1 or not (names[0] == "arr_0" or any(_spelt(names[0], *r) for r in roles)):
            return None
        if not len(array := np.atleast_1d(self._read()[names[0]])):
            raise InputError(f"{self.path} holds no samples")
        return Samples.of(as_inputs(array, self.path), torch.zeros(len(array)))

    def measured(self) -> Splits | None:
        """Read the data with its labels as they stand, if those are amounts or masks."""
        labels = self._read(lambda name: any(word in name.lower() for word in _ROLES["labels"]))
        parts = ("", *TRAIN_NAMES, *TEST_NAMES)
        if not any(
            _are_measured(values) and any(_spelt(name, word, part) for part in parts)
            for name, values in labels.items()
            for word in _ROLES["labels"]
        ):
            return None
        chosen = self._parts(self._read())
        kind = np.float32 if any(given.dtype.kind == "f" for _, given in chosen) else np.int64
        return self._splits(chosen, [torch.from_numpy(y.astype(kind)) for _, y in chosen], ())

    def _parts(self, arrays: dict[str, _Array]) -> list[tuple[_Array, _Array]]:
        """Return the inputs and labels of the training and the test part, or of the only one."""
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
        return chosen

    def _splits(
        self, chosen: list[tuple[_Array, _Array]], labels: list[Tensor], classes: tuple[str, ...]
    ) -> Splits:
        parts = [
            Samples(as_inputs(x, self.path), y, torch.arange(len(y)))
            for (x, _), y in zip(chosen, labels, strict=True)
        ]
        shapes = {tuple(part.take(slice(1))[0].shape[1:]) for part in parts}
        if len(shapes) > 1:
            raise InputError(f"{self.path}: training and test inputs differ in shape: {shapes}")
        return self.task(parts, classes)

    def _names(self) -> list[str]:
        with self._opened() as (names, _):
            return names

    def _read(self, is_wanted: Callable[[str], bool] = bool) -> dict[str, _Array]:
        with self._opened() as (names, read):
            return {name: read(name) for name in names if is_wanted(name)}

    @contextmanager
    def _opened(self) -> Iterator[tuple[list[str], Callable[[str], _Array]]]:
        """Yield the names of the file's arrays, and the function that reads one."""
        with _reading(self.path):
            if self.path.suffix.lower() == ".npy":
                self._check_size(self.path.stat().st_size)
                yield ["x"], lambda _: read_npy(self.path)
            elif self.path.suffix.lower() == ".safetensors":
                self._check_size(self.path.stat().st_size)
                with safe_open(self.path, framework="pt") as tensors:
                    yield list(tensors.keys()), lambda name: _as_array(tensors.get_tensor(name))
            else:
                with zipfile.ZipFile(self.path) as packed:
                    self._check_size(sum(member.file_size for member in packed.infolist()))
                with np.load(self.path, allow_pickle=False) as file:
                    yield list(file), file.__getitem__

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


def as_inputs(array: _Array, path: Path) -> Tensor:
    """Return the samples that were read from `path` as checked inputs, with channels first."""
    if array.dtype.kind not in "buif":
        raise InputError(f"{path}: inputs must be numbers, not {array.dtype}")
    inputs = torch.from_numpy(array if array.dtype == np.uint8 else array.astype(np.float32))
    if not inputs.isfinite().all():
        row = int(inputs.isfinite().reshape(len(inputs), -1).all(1).int().argmin())
        raise InputError(f"{path}: input {row} holds NaN or infinity")
    if inputs.ndim == 4 and inputs.shape[3] in (1, 3) and inputs.shape[1] not in (1, 3):
        return inputs.permute(0, 3, 1, 2).contiguous()
    return inputs[:, None] if inputs.ndim == 1 else inputs


def read_npy(path: Path) -> _Array:
    with _reading(path):
        # Mapping it first refuses a header that claims more than the file holds.
        return np.array(np.lib.format.open_memmap(path, mode="r"))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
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
        raise InputError(f"cannot read arrays from {path}: {brief(error)}") from None


def _as_array(tensor: Tensor) -> _Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()


def _are_measured(labels: _Array) -> bool:
    """Say whether `labels` are numbers that can't be classes, one-hot rows or several labels."""
    if labels.dtype.kind not in "buif":
        return False
    if labels.ndim == 2 and labels.shape[1] > 1:
        return not np.isin(labels, (0, 1, IGNORED)).all()
    return labels.ndim > 2 or bool(((labels % 1 != 0) | (labels < 0)).any())


def _spelt(name: str, word: str, part: str) -> bool:
    """Whether `name` is `word` and `part` in either order, whatever the case and separator."""
    return re.sub(r"[\W_]", "", name.lower()) in (word + part, part + word)
