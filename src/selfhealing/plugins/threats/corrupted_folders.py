"""ImageNet-C's layout, in which every corruption and severity has a copy of one tree of files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.datasets.images import pictures_by_class
from selfhealing.datasets.pictures import Pictures, is_litter, visible


def corruption_folders(root: Path, severities: int, depth: int = 2) -> list[Path]:
    """Return the folders that hold severities: `root` itself, or those up to `depth` below it."""
    inner = [child for child in visible(root) if child.is_dir()] if root.is_dir() else []
    if {child.name for child in inner} & {str(level + 1) for level in range(severities)}:
        return [root]
    below = (corruption_folders(child, severities, depth - 1) for child in inner if depth)
    return [folder for folders in below for folder in folders]


class CopiedFolders:
    """Lists the first folder that it reads. The others must have the same files, and share that."""

    def __init__(self) -> None:
        self._checked: list[Path] = []
        self._files: list[Path] = []
        self._contents: set[str] = set()

    def read(self, folder: Path, grey: bool) -> tuple[Samples, tuple[str, ...]]:
        """Return the pictures of one severity, and the name of each label."""
        if not folder.is_dir():
            raise InputError(f"there is no folder {folder}: name those you have as `severities`")
        if not self._checked:
            by_class = pictures_by_class(folder)
            self._files = [
                path.relative_to(folder) for paths in by_class.values() for path in paths
            ]
            self._contents, self._classes = _contents(folder), tuple(by_class)
            counts = torch.tensor([len(paths) for paths in by_class.values()])
            self._labels = torch.arange(len(counts)).repeat_interleave(counts)
        elif folder not in self._checked and (unmatched := _contents(folder) ^ self._contents):
            raise InputError(
                f"{folder} and {self._checked[0]} must hold the same pictures, but only one of "
                f"them has {min(unmatched)}"
            )
        self._checked.append(folder)
        pictures = Pictures(_Under(folder, self._files), "L" if grey else "RGB", None, keep=False)
        return Samples.of(pictures, self._labels), self._classes


def _contents(folder: Path) -> set[str]:
    """Return the names of the files in the class folders, which is quicker than to make paths."""
    classes = [child.name for child in visible(folder) if child.is_dir()]
    listed = ((name, file) for name in classes for file in os.listdir(folder / name))  # noqa: PTH208
    return {f"{name}/{file}" for name, file in listed if not is_litter(file)}


@dataclass(frozen=True)
class _Under(Sequence[Path]):
    """Paths that are joined when they are read: ImageNet-C has nearly five million."""

    folder: Path
    files: Sequence[Path]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: Any) -> Any:
        return self.folder / self.files[row]
