"""scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998)."""

import torch
from sklearn.datasets import load_digits

from selfhealing.api.data import Samples, Splits
from selfhealing.api.options import Plugin


class Digits(Plugin):
    """1,797 images of 8×8 pixels, of which a fixed 500 are the test set."""

    def load(self) -> Splits:
        digits = load_digits()
        images = torch.from_numpy(digits.images).float()[:, None] / 16
        test, train = Samples.of(images, torch.from_numpy(digits.target)).split(500, seed=0)
        return Splits(train, test, tuple("0123456789"))
