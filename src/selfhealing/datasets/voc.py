"""PASCAL VOC (Everingham et al., 2010) as a multi-label task, from the unpacked VOCdevkit."""

from pathlib import Path
from xml.etree import ElementTree

import torch
from pydantic import Field, PositiveInt

from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError, brief
from selfhealing.api.labels import IGNORED
from selfhealing.api.options import Plugin, UserPath
from selfhealing.datasets.download import unpacked
from selfhealing.datasets.pictures import Pictures

_NAMES = """aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike
person pottedplant sheep sofa train tvmonitor"""
CLASSES = tuple(_NAMES.split())


class VOC(Plugin):
    """Trains on `trainval` of the given years, and tests on 2007's `test`.

    A class that a picture holds only as a `difficult` object is ignored there, as in the devkit.
    """

    path: UserPath | None = None
    """The folder with VOC2007 in it. The default is VOCdevkit in the data folder."""
    years: tuple[int, ...] = Field(default=(2007, 2012), min_length=1)
    """The years to train on."""
    size: PositiveInt = 128
    """Pictures are stretched to this side, since a crop could cut an object out."""
    difficult: bool = False
    """Whether objects that are marked as difficult count as present. Otherwise a class that
    has only such objects in a picture is ignored there, as in the devkit."""

    def load(self) -> Splits:
        root = unpacked(self.path, "VOCdevkit", "http://host.robots.ox.ac.uk/pascal/VOC/")
        train = self._part([root / f"VOC{year}" for year in self.years], "trainval")
        return Splits(train, self._part([root / "VOC2007"], "test"), CLASSES)

    def _part(self, folders: list[Path], name: str) -> Samples:
        paths, labels = [], []
        for folder in folders:
            source = folder / "ImageSets/Main" / f"{name}.txt"
            try:
                for stem in source.read_text("utf-8-sig").split():
                    paths.append(folder / "JPEGImages" / f"{stem}.jpg")
                    labels.append(self._present(source := folder / "Annotations" / f"{stem}.xml"))
            except (OSError, ValueError, ElementTree.ParseError) as error:
                raise InputError(f"cannot read {source}: {brief(error)}") from None
        if not paths:
            raise InputError(f"{source} lists no pictures")
        return Samples.of(
            Pictures(paths, "RGB", (self.size, self.size), crop=False), torch.tensor(labels)
        )

    def _present(self, annotation: Path) -> list[int]:
        found: dict[str, int] = {}
        for each in ElementTree.parse(annotation).findall("object"):
            name = each.findtext("name", "").strip().lower()
            counts = self.difficult or each.findtext("difficult", "0").strip() != "1"
            found[name] = 1 if counts else found.get(name, IGNORED)
        if strange := found.keys() - set(CLASSES):
            raise ValueError(f"{min(strange)!r} is no VOC class")
        return [found.get(name, 0) for name in CLASSES]
