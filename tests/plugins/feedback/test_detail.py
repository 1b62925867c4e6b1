import numpy as np
import pytest
import torch

from selfhealing.plugins.feedback.detail import detail_statistics

OF_GREY = [[-1, 0, 1, 0], [-1, 1, 0, 0], [-1, 0, 0, 1], [0, -1, 1, 0], [1, -1, -1, 1]]
"""The weights of a 2 × 2 window's pixels, row by row. The colour has the first two."""


def power_means(planes, weights):
    windows = np.lib.stride_tricks.sliding_window_view(planes, (2, 2), (1, 2)).reshape(-1, 4)
    sizes = np.abs(windows @ np.transpose(weights))
    return [value for order in (2, 1, 0.5) for value in (sizes**order).mean(0) ** (1 / order)]


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_the_statistics_have_the_values_and_the_order_that_stored_controllers_rest_on(channels):
    pictures = np.random.default_rng(0).normal(size=(2, channels, 16, 24))
    for picture, found in zip(pictures, detail_statistics(torch.tensor(pictures), 3), strict=True):
        expected = []
        for side in (1, 2, 4):
            pooled = picture.reshape(channels, 16 // side, side, 24 // side, side).mean((2, 4))
            expected += power_means(pooled.mean(0, keepdims=True), OF_GREY)
            expected += power_means(np.diff(pooled, axis=0), OF_GREY[:2]) if channels > 1 else []
        assert found.numpy() == pytest.approx(np.log(np.add(expected, 4e-3)), abs=1e-5)
