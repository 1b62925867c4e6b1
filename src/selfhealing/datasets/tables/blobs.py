"""Two Gaussian blobs whose labels follow different rules (after Chen, 2024, Figure 5.3a)."""

import numpy as np
import pandas as pd
import torch
from pydantic import Field

from selfhealing.api.options import Number
from selfhealing.datasets.tables.source import Tabular, Text


class TwoBlobs(Tabular):
    """The majority is on the left and the minority on the right, each with unit variance.

    A line through each blob's centre gives its labels. Unless the two lines coincide, no linear
    classifier is right about both groups.
    """

    label: Text = "label"
    """The column to predict."""
    group: Text = "group"
    """The column that says which group each row belongs to."""
    test_share: Number = Field(default=0.5, gt=0, lt=1)
    """The share of each group that is set aside for testing."""
    size: int = Field(default=2000, ge=2, le=10_000_000)
    """Rows in each blob."""
    angles: tuple[Number, Number] = (60.0, -15.0)
    """The tilt of the majority's line and of the minority's, in degrees."""
    distance: Number = Field(default=4.0, ge=0)
    """Between the centres."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Of the random draw."""

    def frame(self) -> pd.DataFrame:
        random = torch.Generator().manual_seed(self.seed)
        across, up = torch.randn(2, 2 * self.size, generator=random).double().numpy()
        side = np.repeat([0, 1], self.size)
        tilt = np.radians(self.angles)[side]
        columns = {
            "x": across + (side - 0.5) * self.distance,
            "y": up,
            "label": np.where(up * np.cos(tilt) > across * np.sin(tilt), "above", "below"),
            "group": np.array(["majority", "minority"])[side],
        }
        return pd.DataFrame(columns)
