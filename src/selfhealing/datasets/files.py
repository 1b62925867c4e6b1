"""Users' folders with a file for each sample: recordings, arrays or texts."""

import struct
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy.io import wavfile
from torch import Tensor

from selfhealing.api.data import Listed, Samples, Splits
from selfhealing.api.errors import InputError, brief
from selfhealing.api.ragged import Ragged
from selfhealing.api.text import TextSplits, label_name
from selfhealing.datasets.arrays import MOST_BYTES, as_inputs, read_npy
from selfhealing.datasets.left_out import left_out
from selfhealing.datasets.own import TEST_NAMES, TRAIN_NAMES, OwnData
from selfhealing.datasets.pictures import visible
from selfhealing.datasets.texts.labelled import MOST_CHARACTERS, Labelled, task

_ByClass = dict[str, list[Path]]


class Files(OwnData):
    """A .wav recording or a .npy array for each sample, in a flat folder or one for each class.

    `train/` and `test/` may hold the class folders. A flat folder has no labels, and is for `heal`.
    Samples may differ in size for `heal`, and for `evaluate` without a threat.

    A recording becomes (channels, time) with values from -1 to 1, and all must have the same sample
    rate. An array of unsigned bytes is pixels, and is divided by 255. The limit is 32 GiB.
    """

    mono: bool = False
    """Average each recording's channels, and give it the shape (time,)."""

    def load(self) -> Splits:
        parts = _parts(self.path, (".wav", ".npy"))
        classes = sorted({name for part in parts for name in part})
        labelled = [
            (path, classes.index(name)) for part in parts for name in part for path in part[name]
        ]
        files, labels = zip(*labelled, strict=True)
        whole = Samples.of(self._read(files), torch.tensor(labels))
        counts = [sum(map(len, part.values())) for part in parts]
        return self.task([replace(whole, ids=ids) for ids in whole.ids.split(counts)], classes)

    def unlabelled(self) -> Samples | None:
        if not (files := _flat(self.path, (".wav", ".npy"))):
            return None
        return Samples.of(self._read(files), torch.zeros(len(files)))

    def _read(self, files: Sequence[Path]) -> Tensor | Ragged:
        if len({path.suffix.lower() for path in files}) > 1:
            raise InputError(f"{self.path} holds both recordings and arrays: keep one kind")
        if files[0].suffix.lower() == ".wav":
            samples = self._recordings(files)
        elif self.mono:
            raise InputError("mono is for recordings, and these are arrays")
        else:
            samples = [as_inputs(read_npy(path)[None], path)[0] for path in files]
        for path, sample in zip(files, samples, strict=True):
            if not sample.numel():
                raise InputError(f"{path} holds no values")
            if (sample.dtype, sample.ndim) != (samples[0].dtype, samples[0].ndim):
                raise InputError(f"{path} and {files[0]} differ in their type or number of axes")
        is_even = len({sample.shape for sample in samples}) == 1
        return torch.stack(samples) if is_even else Ragged([sample[None] for sample in samples])

    def _recordings(self, files: Sequence[Path]) -> list[Tensor]:
        rates, recordings = zip(*map(_recording, files), strict=True)
        for path, rate in zip(files, rates, strict=True):
            if rate != rates[0]:
                raise InputError(
                    f"{path} has {rate} samples a second, and {files[0]} has {rates[0]}: resample "
                    "them to the model's rate"
                )
        return [recording.mean(0) if self.mono else recording for recording in recordings]


class TextFiles(OwnData):
    """A .txt file for each text, in a flat folder or one for each class, as IMDB's reviews come.

    `train/` and `test/` may hold the class folders. A flat folder has no labels, and is for `heal`.
    """

    encoding: str = "utf-8-sig"
    """The files' encoding."""

    def texts(self) -> TextSplits:
        train, *test = map(self._labelled, _parts(self.path, (".txt",)))
        return task(train, test[0] if test else None, share=self.test_share)

    def unlabelled(self) -> Samples | None:
        if not (files := _flat(self.path, (".txt",))):
            return None
        return Samples.of(Listed(list(map(self._text, files))), torch.zeros(len(files)))

    def _labelled(self, part: _ByClass) -> Labelled:
        names = [label_name(name) for name in part for _ in part[name]]
        return Labelled([self._text(path) for name in part for path in part[name]], names)

    def _text(self, path: Path) -> tuple[str]:
        try:
            text = path.read_text(self.encoding).strip()
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8: save it as that, or set `encoding`") from None
        except (OSError, LookupError) as error:
            raise InputError(f"cannot read {path}: {brief(error)}") from None
        if "\0" in text:
            raise InputError(f"{path} is not UTF-8: save it as that, or set `encoding`")
        if len(text) > MOST_CHARACTERS:
            raise InputError(f"{path} is over {MOST_CHARACTERS:,} characters long, the limit")
        return (text,)


def _recording(path: Path) -> tuple[int, Tensor]:
    """Return a WAV file's sample rate, and its (channels, time) values from -1 to 1."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", wavfile.WavFileWarning)  # such as a file that was cut
            warnings.filterwarnings("ignore", "Chunk .non-data.")  # which editors add
            rate, stored = wavfile.read(path)
    except (OSError, ValueError, EOFError, struct.error, wavfile.WavFileWarning) as error:
        raise InputError(f"cannot read the recording {path}: {brief(error)}") from None
    values = np.atleast_2d(stored.T).astype(np.float32)
    if stored.dtype.kind != "f":
        half_range = 2 ** (8 * stored.dtype.itemsize - 1)
        values = values / half_range - (stored.dtype.kind == "u")
    return rate, as_inputs(values, path)


def _flat(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the files of a folder that holds no folders, or else none."""
    is_flat = not _folders(folder)
    return _checked_size(_files(folder, suffixes), folder) if is_flat else []


def _parts(root: Path, suffixes: Collection[str]) -> list[_ByClass]:
    """Return each class's files: for the training and the test part, or for the only one."""
    named = {folder.name.lower(): folder for folder in _folders(root) if _folders(folder)}
    roots = [
        next(named[name] for name in names if name in named)
        for names in (TRAIN_NAMES, TEST_NAMES)
        if named.keys() & set(names)
    ]
    if roots:
        _left_beside(root, roots.__contains__, "as neither the training nor the test folder")
    parts = []
    for part in roots or [root]:
        if not (classes := _folders(part)):
            raise InputError(f"{part} has no class folders: put the files in {part / 'CLASS'}")
        _left_beside(part, Path.is_dir, "as files in no class folder")
        parts.append({folder.name: _files(folder, suffixes) for folder in classes})
    _checked_size([path for part in parts for files in part.values() for path in files], root)
    return parts


def _folders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    return [path for path in visible(folder) if path.is_dir()]


def _files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    def is_wanted(path: Path) -> bool:
        return path.suffix.lower() in suffixes and path.is_file()

    if not (files := list(filter(is_wanted, visible(folder)))):
        raise InputError(f"{folder} holds no {' or '.join(suffixes)} files")
    _left_beside(folder, is_wanted, f"as no {' or '.join(suffixes)} files")
    return files


def _left_beside(folder: Path, is_used: Callable[[Path], bool], why: str) -> None:
    left_out(why, [path for path in visible(folder) if not is_used(path)])


def _checked_size(files: list[Path], folder: Path) -> list[Path]:
    if (size := sum(path.stat().st_size for path in files)) > MOST_BYTES:
        raise InputError(f"{folder} holds {size / 2**30:.0f} GiB, and the limit is 32 GiB")
    return files
