"""The options that readers of users' labelled data share."""

from collections.abc import Sequence

from pydantic import Field

from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin, UserPath

TEST_NAMES = ("test", "testing", "val", "valid", "validation")
"""What the test part may be called, in order of preference."""
TRAIN_NAMES = ("train", "training")
USUAL_TEST_SHARE = 0.2


class OwnData(Plugin):
    path: UserPath
    """The file or folder. A relative path counts from the experiment file."""
    test_share: Number | None = Field(default=None, gt=0, lt=1)
    """The share to test on, when the data has no test part. The default is a fifth or, if
    nothing is trained or fitted, all of it."""

    def task(self, parts: Sequence[Samples], classes: Sequence[str]) -> Splits:
        """From a training and a test part, or from one part by a fixed random division."""
        if len(parts) == 2:
            if self.test_share is not None:
                raise InputError(f"{self.path} has a test part of its own: leave out test_share")
            return Splits(parts[0], parts[1], tuple(classes))
        (whole,), share = parts, self.test_share or USUAL_TEST_SHARE
        count = max(1, min(round(share * len(whole)), len(whole) - 1))
        test, train = whole.split(count, seed=0)
        return Splits(train, test, tuple(classes), undivided=None if self.test_share else whole)
