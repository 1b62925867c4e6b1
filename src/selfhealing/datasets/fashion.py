"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from its four IDX files."""

from selfhealing.api.data import Samples, Splits
from selfhealing.api.options import Plugin
from selfhealing.datasets.download import fetch
from selfhealing.datasets.idx import labelled_images

_HOME = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
_MD5 = {
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}
_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


class FashionMNIST(Plugin):
    """60,000 training and 10,000 test images."""

    def load(self) -> Splits:
        return Splits(_part("train"), _part("t10k"), tuple(_CLASSES.split(",")))


def _part(prefix: str) -> Samples:
    names = (f"{prefix}-images-idx3-ubyte.gz", f"{prefix}-labels-idx1-ubyte.gz")
    paths = [fetch(f"fashion-mnist/{name}", _HOME + name, f"md5:{_MD5[name]}") for name in names]
    return labelled_images(*paths)
