"""Users' pictures, in one folder per class. They are decoded on demand."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from pydantic import PositiveInt

from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.datasets.left_out import left_out
from selfhealing.datasets.own import TEST_NAMES, TRAIN_NAMES, OwnData
from selfhealing.datasets.pictures import Pictures, pictures_in, stored_mode, visible

_Files = dict[str, list[Path]]


class Images(OwnData):
    """`CLASS/*.png`, or `train/CLASS/*.png` beside `test/CLASS/*.png`.

    Classes are matched to a model's own by name, WordNet id or number. For a model that has no
    names, they count in sorted order, as in torchvision's ImageFolder.

    `val/` may stand for `test/`. Pictures may be grey, in colour or transparent, up to Pillow's
    limit of about 179 million pixels. If their sizes differ, give `size`, unless the model brings
    its publisher's own resizing.

    `heal` also takes a flat folder of pictures, as unlabelled data or as `shifted`.
    """

    size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """Scale and centre-crop to this side, or (height, width). It is needed if sizes differ,
    unless the model comes with its publisher's own resizing."""
    colour: Literal["auto", "rgb", "grey"] = "auto"
    """`auto` gives one channel if every picture is stored as grey, and else three."""

    def load(self) -> Splits:
        if not self.path.is_dir():
            raise InputError(f"there is no folder {self.path}")
        inner = {each.name.lower(): each for each in visible(self.path) if each.is_dir()}
        # One that holds no folders is a class, as `train` is among vehicles, unless all are so.
        if inner.keys() - {*TRAIN_NAMES, *TEST_NAMES}:
            inner = {k: v for k, v in inner.items() if any(map(Path.is_dir, visible(v)))}
        roots = [
            next(inner[name] for name in names if name in inner)
            for names in (TRAIN_NAMES, TEST_NAMES)
            if any(name in inner for name in names)
        ]
        if roots:
            unused = [each for each in visible(self.path) if each not in roots]
            left_out("as neither the training nor the test folder", unused)
        listed = [pictures_by_class(root) for root in roots or [self.path]]
        classes = sorted(listed[0])
        if unseen := sorted(listed[-1].keys() - listed[0].keys()):
            raise InputError(f"{roots[1]} has the class {unseen[0]!r}, which {roots[0]} lacks")
        files = [path for part in listed for paths in part.values() for path in paths]
        number = {name: index for index, name in enumerate(classes)}
        labels = [number[name] for part in listed for name, paths in part.items() for _ in paths]
        whole = Samples.of(self._pictures(files), torch.tensor(labels))
        counts = [sum(map(len, part.values())) for part in listed]
        parts = [replace(whole, ids=ids) for ids in whole.ids.split(counts)]
        return self.task(parts, classes)

    def unlabelled(self) -> Samples | None:
        if not self.path.is_dir() or any(each.is_dir() for each in visible(self.path)):
            return None
        others: list[Path] = []
        if not (files := pictures_in(self.path, others)):
            raise InputError(f"{self.path} holds no pictures that Pillow reads")
        left_out("as files that Pillow can't read", others)
        return Samples.of(self._pictures(files), torch.zeros(len(files)))

    def _pictures(self, files: list[Path]) -> Pictures:
        mode = {"rgb": "RGB", "grey": "L"}.get(self.colour) or stored_mode(files)
        size = (self.size, self.size) if isinstance(self.size, int) else self.size
        return Pictures(files, mode, size)


def pictures_by_class(root: Path) -> _Files:
    """Return the pictures in each of the class folders in `root`, in the order of their names."""
    others: list[Path] = []
    listed = {each.name: pictures_in(each, others) for each in visible(root) if each.is_dir()}
    if not listed:
        raise InputError(f"{root} has no class folders: put pictures in {root / 'CLASS'}")
    # Skipping an empty class would renumber the later ones, unnoticed.
    if empty := [name for name, paths in listed.items() if not paths]:
        raise InputError(f"the class folder {root / empty[0]} holds no pictures that Pillow reads")
    left_out("as files that Pillow can't read", others)
    left_out("as files in no class folder", [each for each in visible(root) if not each.is_dir()])
    return listed
