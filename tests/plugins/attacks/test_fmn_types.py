"""The minimum-norm attack on a model whose scores are wider than its inputs."""

import numpy as np
from sklearn.tree import DecisionTreeClassifier

import selfhealing as sh


def test_a_curve_on_float32_rows_finds_the_distance_to_a_stumps_threshold():
    x = np.float32([[0.1, 0.5], [0.3, 0.5], [0.7, 0.5], [0.9, 0.5]])
    y = np.array([0, 0, 1, 1])
    stump = DecisionTreeClassifier(max_depth=1).fit(x, y)
    result = sh.evaluate(stump, (x, y), eps=0.3, curve=True, effort="quick")
    np.testing.assert_allclose(result.samples["min_distance"], abs(x[:, 0] - 0.5), rtol=0.01)
