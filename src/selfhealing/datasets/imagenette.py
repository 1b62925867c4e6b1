"""Imagenette (fast.ai): photographs of ten of ImageNet's classes, from the unpacked folder."""

from selfhealing.api.data import Splits
from selfhealing.api.options import Plugin, UserPath
from selfhealing.datasets.download import unpacked
from selfhealing.datasets.images import Images

_HOME = "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz"


class Imagenette(Plugin):
    """13,394 photographs, cut to 224 pixels a side. The `val` part is the test set.

    Most were in the training data of published ImageNet models, which overstates their accuracy.
    """

    path: UserPath | None = None
    """The folder with `train` and `val`. The default is imagenette2-320 in the data folder."""

    def load(self) -> Splits:
        folder = unpacked(self.path, "imagenette2-320", _HOME)
        return Images(path=folder, size=224, colour="rgb").load()
