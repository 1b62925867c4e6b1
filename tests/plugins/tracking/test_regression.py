"""The closed forms of tracking control, against least squares and brute force."""

from itertools import product

import pytest
import torch

from selfhealing._internal.tracking.moments import Moments
from selfhealing.api.control import Site
from selfhealing.api.reference import HealthyState, StoredReference
from selfhealing.plugins.tracking.budget import ranks_within
from selfhealing.plugins.tracking.control import NO_CONTROL, SCALES, bytes_of
from selfhealing.plugins.tracking.regression import Gains, Regression
from selfhealing.plugins.tracking.targets import Distribution

SITE = Site("layer", (), 8)


def states(count=4000):
    return 3 + torch.randn(count, 8) @ (torch.eye(8) + 0.2 * torch.randn(8, 8))


def regression(x, errors, weights=None, mixing=True):
    moments = Moments(mixing)
    for part in zip(x.split(700), errors.split(700), strict=True):
        moments.add(*part)
    weights = torch.ones(8) if weights is None else weights
    return Regression(SITE, moments.of_errors(), weights.double())


def change(control, x):
    return control(x[:, None])[:, 0] - x


def least_squares(x, errors):
    design = torch.cat([x, torch.ones(len(x), 1)], 1).double()
    return (design @ torch.linalg.lstsq(design, errors.double()).solution).float()


def test_a_full_control_is_least_squares():
    errors = (x := states()) @ torch.randn(8, 8) * 0.2 + 1 + 0.1 * torch.randn(4000, 8)
    ours, best = change(regression(x, errors).control(8), x), least_squares(x, errors)
    assert (ours - best).norm() < 0.02 * (best - best.mean(0)).norm()


def test_scales_are_each_features_own_least_squares():
    errors = (x := states()) @ torch.randn(8, 8) * 0.2
    best = torch.cat([*map(least_squares, x.split(1, 1), errors.split(1, 1))], 1)
    fitted = regression(x, errors, mixing=False)
    torch.testing.assert_close(change(fitted.control(SCALES), x), best, atol=0.02, rtol=0)
    removed = (errors.square() - (errors - best).square()).mean(0).sum()
    assert fitted.gains().of_scales == pytest.approx(float(removed), rel=0.01)


@pytest.mark.parametrize("rank", [SCALES, 2, 8])
def test_the_healthy_variance_is_kept_where_least_squares_would_shrink_it(rank):
    healthy = states()
    faulty = 2 * healthy + 2 * torch.randn(4000, 8)
    fitted = regression(faulty, healthy - faulty)
    shrunk, kept = (faulty + change(fitted.control(rank, keeps), faulty) for keeps in (False, True))
    assert (shrunk.std(0) < 0.9 * healthy.std(0)).all()
    torch.testing.assert_close(kept.std(0), healthy.std(0), rtol=0.06, atol=0)


def test_one_direction_goes_to_the_error_that_matters():
    x, errors = torch.randn(4000, 8), torch.zeros(4000, 8)
    errors[:, 0], errors[:, 1] = 3 * x[:, 5], x[:, 6]
    weights = torch.tensor([1.0, 100, 1, 1, 1, 1, 1, 1])
    for own, removed, kept in ((None, 0, 1), (weights, 1, 0)):
        left = errors - change(regression(x, errors, own).control(1), x)
        share = left.std(0) / errors.std(0)
        assert share[removed] < 0.05
        assert share[kept] > 0.95


def test_noise_alone_promises_no_gain_and_a_constant_feature_gets_none():
    x = states()
    x[:, 0] = 5 + 1e-6 * torch.randn(4000)
    fitted = regression(x, torch.randn(4000, 8))
    assert fitted.gains().by_rank.sum() < 0.01
    assert fitted.control(8).down.abs().max() < 1


def test_stored_statistics_are_restored():
    healthy, faulty = states(), 2 * states() - 1
    stored = HealthyState(healthy.mean(0), healthy.T.cov(), torch.ones(8))
    (moments := Moments(True)).add(faulty)
    errors = Distribution(StoredReference([SITE], [stored], {})).errors(0, moments)
    healed = faulty + change(Regression(SITE, errors, torch.ones(8).double()).control(8), faulty)
    torch.testing.assert_close(healed.mean(0), stored.mean, atol=0.05, rtol=0)
    assert (healed.T.cov() - stored.covariance).norm() < 0.05 * stored.covariance.norm()


@pytest.mark.parametrize("budget", [0, 40, 150, 300, 600, 10_000])
def test_the_ranks_keep_the_budget_and_come_near_the_best_choice(budget):
    gains = [
        Gains(features, float(torch.rand(())), torch.rand(features).sort(descending=True)[0] ** 3)
        for features in (6, 8, 12)
    ]

    def size(ranks):
        return sum(bytes_of(own.features, rank) for own, rank in zip(gains, ranks, strict=True))

    def gain(ranks):
        pairs = zip(gains, ranks, strict=True)
        return sum(own.of_scales + own.by_rank[:rank].sum() for own, rank in pairs if rank >= 0)

    choices = product(*(range(NO_CONTROL, own.features + 1) for own in gains))
    best = max(gain(ranks) for ranks in choices if size(ranks) <= budget)
    ranks = ranks_within(gains, budget)
    assert size(ranks) <= budget
    assert gain(ranks) >= 0.8 * best
