"""One retraining step against scikit-learn and SciPy."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression

from selfhealing.api.classifier import Classifier
from selfhealing.api.retention import Observation
from selfhealing.datasets.tables.blobs import TwoBlobs
from selfhealing.plugins.policies.retraining import DRO, EmpiricalRisk, Minimax

LINEAR = Classifier((2, 2))


@pytest.fixture
def seen():
    users = TwoBlobs(size=200).table().train
    present = torch.rand(3, len(users)) < torch.tensor([0.9, 0.3])[users.groups]
    return Observation(users, present, torch.tensor([[0.9, 0.7]]))


def line(policy, seen):
    weights = policy.retrain(LINEAR, LINEAR.initial(), seen).double().numpy()
    return np.array([*(weights[2:4] - weights[:2]), weights[5] - weights[4]])


def losses(line, seen):
    margins = (seen.users.features.numpy() @ line[:2] + line[2]) * (
        2 * seen.users.labels - 1
    ).numpy()
    return np.logaddexp(0, -margins)


def counts(seen):
    return [(seen.present.sum(0) * (seen.users.groups == group)).numpy() for group in (0, 1)]


def test_erm_is_logistic_regression_on_those_present(seen):
    reference = LogisticRegression(C=1e9, tol=1e-8)
    reference.fit(seen.users.features.numpy(), seen.users.labels.numpy(), sum(counts(seen)))
    expected = [*reference.coef_[0], *reference.intercept_]
    assert line(EmpiricalRisk(penalty=0), seen) == pytest.approx(expected, abs=0.01)


def test_minimax_reaches_the_least_worst_group_loss(seen):
    def worst(line):
        return max(np.average(losses(line, seen), weights=each) for each in counts(seen))

    best = minimize(worst, np.zeros(3), method="Nelder-Mead").fun
    assert worst(line(Minimax(penalty=0), seen)) == pytest.approx(best, abs=0.002)
    assert worst(line(EmpiricalRisk(penalty=0), seen)) > best + 0.01


def test_dro_reaches_the_joint_minimum_of_the_dual(seen):
    def dual(line, etas):
        factors = (2 * (1 / np.array([0.9, 0.7]) - 1) ** 2 + 1) ** 0.5
        squares = [(losses(line, seen) - eta).clip(0) ** 2 for eta in etas]
        means = [np.average(x, weights=w) for x, w in zip(squares, counts(seen), strict=True)]
        return np.mean(factors * np.sqrt(means) + etas)

    best = minimize(lambda both: dual(both[:3], both[3:]), np.zeros(5))
    assert line(DRO(penalty=0, radius=1), seen) == pytest.approx(best.x[:3], abs=0.02)
