"""The surrogate, the adjoint and the control that they give."""

import pytest
import torch

from selfhealing.api.classifier import Classifier
from selfhealing.api.retention import density_loss
from selfhealing.datasets.tables.blobs import TwoBlobs
from selfhealing.harness.retention.population import Population
from selfhealing.harness.retention.simulator import BudgetedSimulator, RetentionSystem
from selfhealing.plugins.dynamics.churn import Bernoulli
from selfhealing.plugins.policies.control import OptimalControl, adjoints
from selfhealing.plugins.policies.retraining import EmpiricalRisk
from selfhealing.plugins.policies.solver import minimise, random_search
from selfhealing.plugins.policies.surrogate import DensityModel, Rate

LINEAR = Classifier((2, 2))


def test_a_rate_is_recovered_from_counts():
    risks, trials = torch.linspace(0, 1, 40), torch.full((40,), 1e5)
    found = Rate.fit(risks, torch.binomial(trials, Rate(2.0, 3.0)(risks)), trials)
    assert (found.level, found.slope) == pytest.approx((2, 3), abs=0.03)


@pytest.mark.parametrize("successes", [[10.0, 50, 90], [0.0, 0, 0], [100.0, 100, 100]])
def test_a_rate_falls_with_the_loss_whatever_the_counts(successes):
    risks = torch.tensor([0.0, 0.5, 1.0], dtype=torch.float64)
    rates = Rate.fit(risks, torch.tensor(successes), torch.full((3,), 100.0))(risks)
    assert (rates.diff() < 0).all()
    assert rates.mean().item() == pytest.approx(sum(successes) / 300, abs=0.01)


@pytest.mark.parametrize("running", [0.0, 0.3])
def test_the_adjoint_is_the_gradient_of_the_objective(running):
    surrogate = DensityModel(Rate(-1.0, 2.0), Rate(3.0, 4.0))
    risks, influx = torch.rand(6, 3, dtype=torch.float64), torch.rand(6, 3) / 2
    states = [torch.rand(3, dtype=torch.float64, requires_grad=True)]
    for risk, share in zip(risks, influx, strict=True):
        states.append(surrogate(states[-1], risk, share))
    objective = states[-1].log().sum() + running * sum(each.log().sum() for each in states[1:-1])
    expected = torch.stack(torch.autograd.grad(objective, states[1:]))
    retention = (surrogate.staying(risks) - surrogate.joining(risks)) * (1 - influx)
    found = adjoints(retention, 1 / torch.stack(states[1:]).detach(), running)
    assert torch.allclose(found, expected)


def deployed(policy, dynamics, horizon):
    table = TwoBlobs(seed=7).table()
    world = RetentionSystem(
        Population.drawn(table.train, table.groups, 1000, {}, 0), dynamics, horizon, 0
    )
    plan, users = policy.fit(BudgetedSimulator(world, 30 * horizon), LINEAR), world.population.users
    right = LINEAR.predict(plan.weights, users.features) == users.labels
    ends = world.trajectories(right, 64)[-1]
    return plan, right.float(), ends.mean(0), density_loss(ends, world.sizes).mean()


def test_it_beats_retraining_and_foresees_the_outcome():
    plan, _, ends, loss = deployed(OptimalControl(), Bernoulli(), 20)
    assert loss < deployed(EmpiricalRisk(), Bernoulli(), 20)[-1] - 0.003
    assert plan.forecast[-1].tolist() == pytest.approx(ends.tolist(), abs=0.06)


def test_it_serves_the_other_group_before_an_influx():
    influx = Bernoulli(influx=[{"step": 10, "group": "minority"}])
    usual, ahead = (
        deployed(OptimalControl(running=0, knots=12), d, 12)[1] for d in (Bernoulli(), influx)
    )
    assert ahead[:10, :1000].mean() > usual[:10, :1000].mean() + 0.1
    assert ahead[10:, 1000:].mean() > ahead[:10, 1000:].mean() + 0.1


def test_the_random_search_descends_steps_on_which_gradients_vanish():
    def cost(points):
        return (20 * (points[..., 0] - 1.5)).round().abs()

    start = torch.tensor([1.0, -1.0])
    assert minimise(cost, start, 50)[0] == 1
    assert random_search(cost, start, 20)[0].item() == pytest.approx(1.5, abs=0.025)
