"""Tiny-ImageNet (Stanford's CS231n), from the unpacked folder."""

from pathlib import Path

import torch

from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError, brief
from selfhealing.api.options import Plugin, UserPath
from selfhealing.datasets.download import unpacked
from selfhealing.datasets.left_out import left_out
from selfhealing.datasets.pictures import Pictures, pictures_in


class TinyImageNet(Plugin):
    """200 classes of 64×64 pictures. The labelled `val` part is the test set."""

    path: UserPath | None = None
    """The folder with wnids.txt. The default is tiny-imagenet-200 in the data folder."""

    def load(self) -> Splits:
        root = unpacked(
            self.path, "tiny-imagenet-200", "http://cs231n.stanford.edu/tiny-imagenet-200.zip"
        )
        try:
            classes = sorted((root / "wnids.txt").read_text("utf-8-sig").split())
            others: list[Path] = []
            train = [(p, n) for n in classes for p in pictures_in(root / "train" / n, others)]
            left_out("as files that Pillow can't read", [p for p in others if p.suffix != ".txt"])
            lines = (root / "val/val_annotations.txt").read_text("utf-8-sig").splitlines()
            fields = [line.split() for line in lines if line.strip()]
            test = [(root / "val/images" / file, name) for file, name, *_ in fields]
            number = {name: index for index, name in enumerate(classes)}
            parts = [
                Samples.of(
                    Pictures([path for path, _ in part], "RGB", None),
                    torch.tensor([number[name] for _, name in part]),
                )
                for part in (train, test)
            ]
        except InputError:
            raise
        except (OSError, ValueError, LookupError) as error:
            raise InputError(f"{root} isn't laid out as Tiny-ImageNet is: {brief(error)}") from None
        return Splits(parts[0], parts[1], tuple(classes))
