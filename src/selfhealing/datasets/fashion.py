"""Fashion-MNIST, which has the files and the format of MNIST."""

from selfhealing.datasets.mnist import MNIST


class FashionMNIST(MNIST):
    """60,000 training and 10,000 test images (Xiao, Rasul and Vollgraf, 2017)."""

    folder = "fashion-mnist"
    home = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
    classes = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
    checksums = (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    )
