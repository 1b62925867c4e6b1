"""The surrogate, and the control that it gives."""

import pytest
import torch

from selfhealing.api.classifier import Classifier
from selfhealing.api.retention import density_loss
from selfhealing.api.table import TableRows
from selfhealing.datasets.tables.blobs import TwoBlobs
from selfhealing.harness.retention.population import Population
from selfhealing.harness.retention.simulator import BudgetedSimulator, RetentionSystem
from selfhealing.harness.retention.yardstick import best_fixed
from selfhealing.plugins.dynamics.churn import Bernoulli
from selfhealing.plugins.dynamics.word_of_mouth import WordOfMouth
from selfhealing.plugins.policies.control import OptimalControl
from selfhealing.plugins.policies.forecast import Forecaster, stages
from selfhealing.plugins.policies.retraining import EmpiricalRisk
from selfhealing.plugins.policies.solver import minimise, random_search
from selfhealing.plugins.policies.surrogate import DensityModel, Rate

LINEAR = Classifier((2, 2))
OPPOSED = TwoBlobs(angles=(45, -45), distance=0)


def test_a_threshold_is_recovered_from_counts():
    risks, trials = torch.linspace(0, 1, 101), torch.full((101,), 1e5)
    truth = 0.2 + 0.7 * (40 * (0.3 - risks)).sigmoid()
    found = Rate.fit(risks, torch.binomial(trials, truth), trials, 0)
    assert (found(risks) - truth).abs().max() < 0.01


@pytest.mark.parametrize("successes", [[10.0, 50, 90], [0.0, 0, 0], [100.0] * 3, [53.0, 50, 47]])
def test_a_rate_is_constant_unless_it_clearly_falls(successes):
    risks = torch.tensor([0.0, 0.5, 1.0])
    rates = Rate.fit(risks, torch.tensor(successes), torch.full((3,), 100.0), 0)(risks)
    assert rates.tolist() == pytest.approx([sum(successes) / 300] * 3)


def test_the_forecast_and_its_adjoint_match_a_plain_recursion():
    users = Population.drawn(OPPOSED.table().train, ("a", "b"), 10, {}, 0).users
    influx, start = torch.zeros(7, 2), torch.tensor([0.6, 0.4])
    influx[4, 1] = 0.5
    lengths = stages(2, influx)
    assert lengths == [4, 1, 2]
    served = DensityModel(lambda k: 0.3 - 0.2 * k, lambda k: 1 - 0.3 * k)
    failed = DensityModel(served.joining, lambda k: 0.6 - 0.5 * k)
    right = (torch.rand(3, 20) < 0.6).float().requires_grad_()
    forecaster = Forecaster(users, served, failed, start, torch.tensor([10, 10]), influx, 0)
    found = forecaster.densities(right, lengths)

    present, expected, steps = start[:, None].expand(2, 10), [], iter(influx)
    for now, length in zip(right.view(3, 2, 10), lengths, strict=True):
        risk, branches = 1 - now.mean(1, keepdim=True), [present, present]
        for _ in range(length):
            arriving = next(steps)[:, None]
            branches = [
                model.staying(risk) * each + model.joining(risk) * (1 - each)
                for model, each in zip((served, failed), branches, strict=True)
            ]
            present = now * branches[0] + (1 - now) * branches[1]
            present = present + arriving * (1 - present)
            expected.append(present.mean(1))
    assert torch.allclose(found, torch.stack(expected), atol=1e-6)
    slopes = [torch.autograd.grad(each[-1].log().sum(), right)[0] for each in (found, expected)]
    assert torch.allclose(*slopes, atol=1e-6)


def deployed(policy, dynamics, horizon, blobs, users=1000):
    """The plan, whom it gets right, its last densities and its loss. None is the best fixed."""
    table = blobs.table()
    population = Population.drawn(table.train, table.groups, users, {}, 0)
    system, users = RetentionSystem(population, dynamics, horizon, 0), population.users
    simulator = BudgetedSimulator(system, 20 * horizon)
    plan = policy.fit(simulator, LINEAR) if policy else best_fixed(system, LINEAR)
    right = LINEAR.predict(plan.weights, users.features) == users.labels
    ends = system.trajectories(right, 32)[-1]
    return plan, right.float(), ends.mean(0), density_loss(ends, system.sizes).mean()


@pytest.mark.slow
def test_it_beats_retraining_and_foresees_the_outcome():
    setting = Bernoulli(), 20, TwoBlobs(seed=7)
    plan, _, ends, loss = deployed(OptimalControl(), *setting)
    assert loss < deployed(EmpiricalRisk(), *setting)[-1] - 0.003
    assert plan.forecast[-1].tolist() == pytest.approx(ends.tolist(), abs=0.02)


@pytest.mark.slow
def test_it_nears_the_best_fixed_model_when_the_groups_want_opposite_rules():
    harsh = Bernoulli(stay_right=1, stay_wrong=0.1, comeback=0.05)
    setting = harsh, 100, TwoBlobs(angles=(90, -90), distance=0)
    policies = OptimalControl(), None, EmpiricalRisk()
    control, fixed, erm = (deployed(policy, *setting)[-1] for policy in policies)
    assert control < fixed + 0.03
    assert erm > fixed + 0.2


@pytest.mark.slow
def test_it_keeps_a_minority_that_retraining_drives_away():
    setting = WordOfMouth(threshold=0.71), 30, OPPOSED
    assert deployed(EmpiricalRisk(), *setting)[2][1] < 0.35
    assert deployed(OptimalControl(), *setting)[2].min() > 0.95
    assert deployed(None, *setting)[2].min() > 0.95


@pytest.mark.slow
def test_taking_turns_beats_every_fixed_model():
    """No line gives both groups 0.85, so a fixed model leaves one at 0.045 / 0.145 or near it."""
    demanding = WordOfMouth(threshold=0.85, stay_low=0.9, join_low=0.045)
    policy = OptimalControl(knots=6, rounds=3, iterations=9)
    assert deployed(policy, demanding, 18, OPPOSED, 300)[2].min() > 0.5
    assert deployed(None, demanding, 18, OPPOSED, 300)[2].min() < 0.4


@pytest.mark.slow
def test_it_serves_the_other_group_before_an_influx():
    influx = Bernoulli(influx=[{"step": 10, "group": "minority"}])
    policy, blobs = OptimalControl(running=0, knots=1), TwoBlobs(seed=7)
    usual, ahead = (deployed(policy, d, 12, blobs)[1] for d in (Bernoulli(), influx))
    assert ahead[:10, :1000].mean() > usual[:10, :1000].mean() + 0.1
    assert ahead[10:, 1000:].mean() > ahead[:10, 1000:].mean() + 0.1


def test_the_random_search_descends_steps_on_which_gradients_vanish():
    def cost(points):
        return (20 * (points[..., 0] - 1.5)).round().abs()

    start = torch.tensor([1.0, -1.0])
    assert minimise(cost, start, 50)[0] == 1
    assert random_search(cost, start, 20)[0].item() == pytest.approx(1.5, abs=0.025)


def test_cross_validation_keeps_it_from_fitting_noise():
    features, ids = torch.randn(4400, 40), torch.arange(4400)
    rows = TableRows(features, (features[:, 0] + torch.randn(4400) > 0).long(), ids % 2, ids)
    met, unseen, classifier = rows.take(ids[:400]), rows.take(ids[400:]), Classifier((40, 2))

    def gap(folds):
        system = RetentionSystem(Population.drawn(met, ("a", "b"), 200, {}, 0), Bernoulli(), 10, 0)
        policy = OptimalControl(folds=folds, knots=1, rounds=2, generations=0)
        weights = policy.fit(BudgetedSimulator(system, 200), classifier).weights[-1]
        right = [classifier.predict(weights, x.features) == x.labels for x in (met, unseen)]
        return right[0].float().mean() - right[1].float().mean()

    assert gap(3) < gap(0) - 0.02
