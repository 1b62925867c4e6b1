"""The options that readers of users' labelled data share."""

from pydantic import Field

from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin, UserPath

TEST_NAMES = ("test", "testing", "val", "valid", "validation")
"""What the test part may be called, in order of preference."""
TRAIN_NAMES = ("train", "training")


class OwnData(Plugin):
    path: UserPath
    """The file or folder. A relative path counts from the experiment file."""
    test_share: Number = Field(default=0.2, gt=0, lt=1)
    """The share that is set aside for testing, when the data has no test part."""

    def divided(self, samples: Samples) -> tuple[Samples, Samples]:
        """A fixed random division into training and test samples."""
        if len(samples) < 2:
            raise InputError(f"{self.path} holds {len(samples)} samples, too few to divide")
        count = min(max(1, round(self.test_share * len(samples))), len(samples) - 1)
        test, train = samples.split(count, seed=0)
        return train, test
